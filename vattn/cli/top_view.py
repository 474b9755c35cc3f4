"""What `vattn top` shows, made from two readings of a server's /status."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich.text import Text

from vattn.bench import charts
from vattn.bench.remote import printable

Status = dict[str, Any]  # one engine's entry in the response of /status

# Each kind of page has a character of its own as well as a colour, for terminals without colour.
KV_KINDS = {"shared": ("▓", "magenta"), "live": ("█", "green"), "cached": ("▒", "blue"), "premapped": ("░", "yellow")}
PAGE_KINDS = {"state": ("■", "cyan"), "snapshot": ("□", "cyan")} | KV_KINDS  # An older server sends only KV_KINDS.
LATENCIES = {"queue": "queue_time", "first token": "time_to_first_token", "between tokens": "time_between_tokens"}
MIN_SLOT_WIDTH = 38  # in characters


class Reading(NamedTuple):
    time: float
    model: str
    engines: dict[str, Status]
    sharing: Sequence[Status] = ()  # With several models: a report for the server, or one for each Serve replica.


def view(url: str, old: Reading, new: Reading, width: int, height: int, problem: str = "") -> Text:
    title = f"{len(new.sharing[0]['models'])} models" if new.sharing else printable(new.model)
    lines = [Text.assemble((title, "bold"), f" at {url}")]
    if problem or not new.engines:
        lines.append(Text(problem or "No engine is running.", "bold red"))
    for report in new.sharing:
        lines += [Text(), *_models(report, new.engines)]
    shown = _engines_to_show(new)
    room = (height - len(lines)) // max(len(shown), 1)
    for name, label in shown.items():
        now = new.engines[name]
        then = old.engines.get(name, now)
        then = then if then["steps"] <= now["steps"] else now  # Fewer steps than before mean that the server restarted.
        head = [Text(), *_activity(label, then, now, new.time - old.time), *_memory(now, width)]
        lines += [*head, *_slots(now["slots"], width, room - len(head))]
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def _engines_to_show(reading: Reading) -> dict[str, str]:
    """Their names, each with its label. Of several models, only those that are on a device have anything to show."""
    if not reading.sharing:
        return {name: name for name in reading.engines}
    awake = (model for report in reading.sharing for model in report["models"] if model["device_bytes"])
    return {name: f"{name} ({each['name']})" for each in awake for name in each["engines"] if name in reading.engines}


def _models(report: Status, engines: Mapping[str, Status]) -> Iterator[Text]:
    """A table of what each model holds, and under it the totals against the budgets."""
    models = report["models"]
    table = [["model", "state", "weights", "cache", "on host", "running", "waiting", "wakes"]]
    for model in models:
        cache = max((engines[name]["pool_bytes"] for name in model["engines"] if name in engines), default=0)
        sizes = (_size(size) if size else "-" for size in (model["device_bytes"], cache, model["host_bytes"]))
        counts = model["running"], model["waiting"], model["switches"]["wakes"]
        table.append([printable(model["name"]), printable(model["state"]), *sizes, *map(str, counts)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    styles = ["bold cyan", *("red" if each["error"] else "" if each["device_bytes"] else "dim" for each in models)]
    for row, style in zip(table, styles, strict=True):
        yield Text("  ".join(map(str.ljust, row, widths)).rstrip(), style)
    totals = []
    for device in sorted({device for model in models for device in model["devices"]}):
        held = _size(sum(model["device_bytes"] for model in models if device in model["devices"]))
        budget = report["max_awake_bytes"].get(device)
        totals.append(f"{held}{f' of {_size(budget)}' if budget else ''} on {printable(device)}")
    on_host = f"{_size(sum(model['host_bytes'] for model in models))} of {_size(report['max_host_bytes'])} on host"
    yield _row("weights", ", ".join([*totals, on_host]))
    yield from (Text(printable(f"{each['name']}: {each['error']}"), "red") for each in models if each["error"])


def percentile(then: Status, now: Status, share: float) -> str:
    """A percentile of the values added to a histogram between two readings, as the upper bound of its bucket."""
    counts = list(itertools.accumulate(new - old for new, old in zip(now["counts"], then["counts"], strict=True)))
    if counts[-1] <= 0:
        return "-"
    bucket = bisect.bisect_left(counts, share * counts[-1])
    seconds = now["bounds"][min(bucket, len(now["bounds"]) - 1)]
    return ("≤" if bucket < len(now["bounds"]) else ">") + (f"{seconds:g}s" if seconds >= 1 else f"{1e3 * seconds:g}ms")


def _row(title: str, *parts: str | tuple[str, str] | Text) -> Text:
    return Text.assemble((f"{title:<10}", "bold cyan"), *parts)


def _activity(name: str, then: Status, now: Status, seconds: float) -> Iterator[Text]:
    def rate(field: str) -> float:
        return float(now[field] - then[field]) / seconds if seconds else 0

    state = f"{printable(name)}, {printable(now['state'])}"
    yield _row("engine", f"{state}: {now['running']} running, {now['waiting']} waiting, {now['preemptions']} preempted")
    hits = f" ({rate('cached_tokens') / rate('prompt_tokens'):.0%} cached)" if rate("prompt_tokens") else ""
    yield _row(
        "a second",
        f"{rate('generation_tokens'):,.0f} output tokens, {rate('prompt_tokens'):,.0f} prompt tokens{hits}, ",
        f"{rate('steps'):.0f} steps",
    )
    if "drafts" in now and rate("drafts"):  # An older server does not send it.
        drafts, tokens, accepted = rate("drafts"), rate("draft_tokens"), rate("accepted_tokens")
        each_step = f"{tokens / drafts:.1f} drafted and {1 + accepted / drafts:.2f} output tokens a request and step"
        yield _row("drafts", f"{accepted / tokens:.0%} accepted; {each_step}")
    for title, share in (("median", 0.5), ("p99", 0.99)):
        each = (f"{label} {percentile(then[field], now[field], share):<8}" for label, field in LATENCIES.items())
        yield _row(title, " ".join(each).rstrip())


def _size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _memory(now: Status, width: int) -> Iterator[Text]:
    page, ceiling = now["page_bytes"], now["ceiling_bytes"]
    pages = {kind: sum(slot.get(kind, 0) for slot in now["slots"]) for kind in PAGE_KINDS} | {
        "shared": now["shared_pages"]
    }
    mapped = sum(pages.values()) * page
    sizes = f"{_size(mapped)} mapped, {_size(now['pool_bytes'])} held, {_size(ceiling)} at most"
    yield _row("memory", f"{sizes}; a page is {charts.size(page)}")
    bar = _bar(pages, max(ceiling, mapped) / page, max(width - 11, len(PAGE_KINDS)))
    yield _row("", bar, ("·" * (width - 11 - len(bar)), "dim"))
    legend = [Text.assemble(style, f" {pages[kind]:,} {kind}  ") for kind, style in KV_KINDS.items()]
    yield _row("pages", *legend)
    if state_bytes := now.get("state_bytes"):
        running, cached = (
            (PAGE_KINDS["state"], f" {now['running']} running  "),
            (PAGE_KINDS["snapshot"], f" {now['snapshots']} in snapshots"),
        )
        yield _row("states", *running, *cached, f", of {_size(state_bytes)} each")
    elif now.get("snapshots"):
        yield _row("snapshots", f"{now['snapshots']} of sliding windows")
    if now.get("adapters"):
        yield _row("adapters", f"{now['adapters']} on the device, in {_size(now['adapter_bytes'])} of the memory held")


def _bar(pages: Mapping[str, int], full: float, width: int) -> Text:
    """A bar on which `full` pages take the whole width. Every kind that has pages gets at least one character."""
    widths = {kind: max(round(pages[kind] * width / full), 1) for kind in PAGE_KINDS if pages.get(kind)}
    while sum(widths.values()) > width:
        widths[max(widths, key=widths.__getitem__)] -= 1
    return Text.assemble(*((PAGE_KINDS[kind][0] * count, PAGE_KINDS[kind][1]) for kind, count in widths.items()))


def _slots(slots: list[Status], width: int, height: int) -> Iterator[Text]:
    """The running slots, and then the idle ones. If not all fit, a quarter of the space is kept for idle ones."""
    if not slots or height < 3:
        return
    columns = max(width // MIN_SLOT_WIDTH, 1)
    room, cell = columns * (height - 2), width // columns
    running, idle = ([slot for slot in slots if slot["running"] == state] for state in (True, False))
    shown = running[: room - min(len(idle), room // 4)]
    shown += idle[: room - len(shown)]
    hidden = f"; {len(slots) - len(shown)} not shown" if len(shown) < len(slots) else ""
    yield Text()
    yield _row("slots", f"{len(running)} running and {len(idle)} idle, as reqId and pages{hidden}")
    sizes = [sum(slot.get(kind, 0) for kind in PAGE_KINDS) for slot in shown]
    cells, largest = [], max(sizes)
    for slot, size in zip(shown, sizes, strict=True):
        bar = _bar(slot, largest, max(cell - 13, len(PAGE_KINDS)))
        cells.append(Text.assemble((f"{slot['req_id']:>4} ", "" if slot["running"] else "dim"), bar, f" {size}"))
        cells[-1].align("left", cell)
    rows = -(-len(cells) // columns)
    yield from (Text().join(cells[row::rows]) for row in range(rows))
