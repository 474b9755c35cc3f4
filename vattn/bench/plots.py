"""Draws measurements, all in one style. matplotlib is imported only when something is drawn."""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vattn.bench.charts import CHARTS, Chart, Panel, plain
from vattn.bench.results import Line
from vattn.runtime.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

FORMATS = (".png", ".svg", ".pdf")
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#222222", "#56B4E9")  # Okabe and Ito's palette
MARKERS, GREY = "osD^vPX", "#B4B9BF"
STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "figure.constrained_layout.hspace": 0.06,
    "figure.constrained_layout.use": True,
    "figure.titlesize": 12,
    "figure.titleweight": "bold",
    "font.size": 10,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "savefig.dpi": 110,
    "text.parse_math": False,  # Dollar signs in a label are plain text.
}

Points = dict[str, dict[Any, Any]]  # by series, then by x


def draw(lines: Sequence[Line], path: Path, title: str | None = None) -> list[Path]:
    """Draw a picture for each kind of line. If there are several kinds, each kind is added to its file's name."""
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"A plot's name must end in {', '.join(FORMATS)}, and {path} does not.")
    kinds = {kind: own for kind in CHARTS if (own := [line for line in lines if line["kind"] == kind])}
    if not kinds:
        raise ConfigError("None of the measurements is of a kind that has a plot.")
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ConfigError(f"Plots need matplotlib ({error}). Install it, and run `vattn plot`.") from error
    paths = []
    for kind, own in kinds.items():
        paths.append(path if len(kinds) == 1 else path.with_stem(f"{path.stem}-{kind}"))
        with matplotlib.rc_context(STYLE):
            figure = Figure()
            compared = kind == "workload" and len({str(line["label"]) for line in own}) > 1
            (_draw_speedups if compared else _draw_chart)(figure, CHARTS[kind], own)
            if title:
                figure.suptitle(title)
            try:
                paths[-1].parent.mkdir(parents=True, exist_ok=True)
                figure.savefig(paths[-1])
            except OSError as error:
                raise ConfigError(f"Cannot write {paths[-1]}: {error.strerror}.") from error
        log.info("Drew %s.", paths[-1])
    return paths


def points_of(chart: Chart, panel: Panel, lines: Sequence[Line], names: Sequence[str]) -> Points:
    """The median `y` of each series at each `x`. `names` gives the series of each line."""
    values: Points = defaultdict(lambda: defaultdict(list))
    for line, name in zip(lines, names, strict=True):
        if (y := line.get(panel.y)) is None:
            continue
        steps = chart.form == "steps" and isinstance(y, list)
        for x, value in enumerate(y) if steps else [(line.get(chart.x), y)]:
            if not (_is_number(value) and (_is_number(x) or (chart.form == "bars" and isinstance(x, str)))):
                raise ConfigError(f"A line of {line['label']} has {chart.x} {x!r} and {panel.y} {value!r}.")
            values[name][x].append(value * panel.scale)
    return {name: {x: statistics.median(ys) for x, ys in by_x.items()} for name, by_x in values.items()}


def speedups(seconds: Points) -> Points:
    """The first engine's time divided by each engine's, on the workloads that the first and another one ran."""
    first, *others = seconds.values()
    compared = [x for x in first if any(other.get(x) for other in others)]
    return {name: {x: first[x] / own[x] for x in compared if own.get(x)} for name, own in seconds.items()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and value >= 0


def _series_names(chart: Chart, lines: Sequence[Line]) -> list[str]:
    """Each line's name in the legend. A field that is the same in every line is left out of it."""
    fields = [field for field in chart.series if len({str(line.get(field)) for line in lines}) > 1] or chart.series
    return [", ".join(str(line.get(field)) for field in fields) for line in lines]


def _panels(chart: Chart, lines: Sequence[Line], names: Sequence[str]) -> Iterator[tuple[str, Panel, Points]]:
    for panel in chart.panels:
        parts = [line.get(panel.split) if panel.split else None for line in lines]
        for part in dict.fromkeys(parts):
            own = [index for index, other in enumerate(parts) if other == part]
            points = points_of(chart, panel, [lines[index] for index in own], [names[index] for index in own])
            if any(y for own in points.values() for y in own.values()):
                yield panel.title.format(part), panel, points


def _draw_chart(figure: "Figure", chart: Chart, lines: Sequence[Line]) -> None:
    names = _series_names(chart, lines)
    # vattn comes first, so that it has the same colour in every picture.
    order = sorted(dict.fromkeys(names), key=lambda name: not name.startswith("vattn"))
    panels = list(_panels(chart, lines, names))
    if not panels:
        raise ConfigError(f"The lines of {lines[0]['label']} have no {chart.panels[0].y}.")
    columns = len(panels) // 2 if len(chart.panels) == 2 and len(panels) % 2 == 0 else chart.columns
    columns = 1 if chart.form == "steps" else min(max(columns, 2), len(panels), chart.columns)
    rows = -(-len(panels) // columns)
    figure.set_size_inches({1: 8, 2: 9}.get(columns, 11.5), 2.9 * rows + 0.7)
    for index, (title, panel, points) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index, title=title, xlabel=chart.x_title)
        if chart.form == "bars":
            format_value = _three_digits if len(points) < 4 else _short_number
            texts = {name: {x: format_value(y) for x, y in own.items()} for name, own in points.items()}
            _draw_bars(axes, chart, points, texts, {name: _colour(order.index(name)) for name in points})
        else:
            _draw_curves(axes, chart, points, order)
        _scale_y(axes, panel.log)
    _add_legend(figure)


def _by_model(lines: Sequence[Line]) -> dict[str, Sequence[Line]]:
    """The lines of each model if the baseline ran several, and otherwise all of them under an empty name."""
    models = dict.fromkeys(str(line.get("model")) for line in lines if line["label"] == lines[0]["label"])
    if len(models) == 1:
        return {"": lines}
    return {model: [line for line in lines if str(line.get("model")) == model] for model in models}


def _draw_speedups(figure: "Figure", chart: Chart, lines: Sequence[Line]) -> None:
    first, *others = labels = list(dict.fromkeys(_series_names(chart, lines)))
    panels = {}
    for model, own in _by_model(lines).items():
        points = points_of(chart, chart.panels[0], own, _series_names(chart, own))
        seconds = {label: points[label] for label in labels if label in points}
        if first in seconds and any(list(speedups(seconds).values())[1:]):
            panels[model] = seconds
    if not panels:
        raise ConfigError("The results have no workload with seconds in common.")
    whose = f"{others[0]}'s" if len(others) == 1 else "each engine's"
    meaning = f"{first}'s time divided by {whose} (higher is better)"
    colours = {first: GREY} | {name: _colour(index) for index, name in enumerate(others)}
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    width = 0.52 * len(labels) * max(len(speedups(seconds)[first]) for seconds in panels.values()) + 1
    figure.set_size_inches(max(8, width * columns), 1.4 * rows + 2.5)
    for index, (model, seconds) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=model or meaning, sharey=next(iter(figure.axes), None))
        _draw_ratios(axes, chart, seconds, colours, with_seconds=not model)
        axes.margins(y=0.17)
    if "" not in panels:
        figure.supylabel(meaning, fontsize=10.5)
    _add_legend(figure)


def _draw_ratios(axes: "Axes", chart: Chart, seconds: Points, colours: dict[str, str], with_seconds: bool) -> None:
    def text(name: str, x: Any) -> str:
        ratio, time = f"{ratios[name][x]:.2f}×", f"{_three_digits(seconds[name][x])} s"
        return "\n".join([ratio] * (name != first) + [time] * with_seconds)

    first, ratios = next(iter(seconds)), speedups(seconds)
    texts = {name: {x: text(name, x) for x in own} for name, own in ratios.items()}
    _draw_bars(axes, chart, ratios, texts, colours)
    axes.axhline(1, color="#666666", linewidth=0.8, linestyle=":", zorder=0.9)
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}×")


def _three_digits(value: float) -> str:
    return plain(value) if value >= 99.95 or isinstance(value, int) else f"{value:#.3g}"


def _short_number(value: float) -> str:
    return _three_digits(value) if value >= 10 or isinstance(value, int) else f"{value:.1f}"


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _draw_bars(axes: "Axes", chart: Chart, points: Points, texts: Points, colours: dict[str, str]) -> None:
    groups, width = list(dict.fromkeys(x for own in points.values() for x in own)), 0.86 / len(points)
    for index, (name, own) in enumerate(points.items()):
        places = [groups.index(x) + (index - (len(points) - 1) / 2) * width for x in own]
        bars = axes.bar(places, list(own.values()), 0.94 * width, color=colours[name], label=name)
        axes.bar_label(bars, list(texts[name].values()), padding=2, fontsize=9 if len(points) < 4 else 7.5)
    axes.set_xticks(range(len(groups)), [x if isinstance(x, str) else chart.tick(x) for x in groups])
    axes.tick_params(axis="x", length=0)
    axes.margins(x=0.02, y=0.12)


def _draw_curves(axes: "Axes", chart: Chart, points: Points, order: list[str]) -> None:
    for name, own in points.items():
        index, (xs, ys) = order.index(name), zip(*sorted(own.items()), strict=True)
        style: dict[str, Any] = {"linewidth": 1} if chart.form == "steps" else {"marker": MARKERS[index % len(MARKERS)]}
        axes.plot(xs, ys, color=_colour(index), label=name, clip_on=False, **style)
    if chart.form == "log2":
        ticks = sorted({x for own in points.values() for x in own})
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [*map(chart.tick, ticks)])
        axes.minorticks_off()
    else:
        axes.set_xlim(left=0)


def _scale_y(axes: "Axes", logarithmic: bool) -> None:
    from matplotlib.ticker import LogLocator

    low, high = axes.dataLim.intervaly
    if logarithmic and 0 < 20 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 3000 * low else (1,)))
        axes.minorticks_off()
    else:
        axes.set_ylim(0, max(axes.get_ylim()[1], 1.08 * high))
    axes.yaxis.set_major_formatter(lambda value, _: plain(value))


def _add_legend(figure: "Figure") -> None:
    drawn: list[Any] = [each for axes in figure.axes for each in axes.containers or axes.lines]
    handles = {str(each.get_label()): each for each in drawn}
    columns = int(figure.get_figwidth() // (0.7 + 0.075 * max(map(len, handles))))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=max(columns, 1))
