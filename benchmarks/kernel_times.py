"""Where a workload's time goes on a GPU: `python -m benchmarks.kernel_times MODEL [WORKLOAD]... [--set KEY=JSON]...`.

The model gets dummy weights. Each workload gives a line with its time, its floor, and each kernel's milliseconds.
A kernel may start while the one before it still runs, so it is charged only from that one's end. The floor is for an
H100 or an H200, and for the models that floors.py names, without FP8. The workload `experts` counts the distinct
experts that a layer uses in a decoding step of `few`.
"""

import argparse
import asyncio
import contextlib
import json
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.floors import BYTES_PER_SECOND, Floor
from vattn import AsyncLLM
from vattn.bench import workloads
from vattn.bench.offline import Timer
from vattn.runtime.config import EngineConfig
from vattn.workers.batch import Batch, RunningRequests
from vattn.workers.execution.runner import Runner
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.spec.model_config import ModelConfig

SHORT_SET = workloads.NAMES[:5]
IDLE = "idle"


def charged(kernels: Iterable[tuple[str, int, int]]) -> Counter[str]:
    """The time of each name, from each kernel's name, start and end. The gaps between kernels go to IDLE."""
    times, now = Counter[str](), None
    for name, start, end in sorted(kernels, key=lambda kernel: kernel[2]):
        now = start if now is None else now
        times[IDLE] += max(start - now, 0)
        times[name] += end - max(start, now)
        now = end
    return times


def short_name(kernel: str) -> str:
    if re.search("nvjet|gemm|splitK|cutlass", kernel):
        return "cublas"
    return "torch" if "at::" in kernel else kernel.split(" ")[0].strip("_").removesuffix("_kernel")


@contextlib.contextmanager
def recorded_batches() -> Iterator[list[Batch]]:
    batches, advance = list[Batch](), RunningRequests.advance

    def recording(*arguments: Any) -> Any:
        result = advance(*arguments)
        batches.extend(result[:1] * bool(len(result[1])))
        return result

    with mock.patch.object(RunningRequests, "advance", recording):
        yield batches


async def count_experts(timer: Timer, vocab_size: int) -> dict[str, object]:
    """These steps run without CUDA graphs, so that each layer's choices can be read."""
    requests, counts = [(prompt, 12) for prompt, _ in workloads.built_in("few", vocab_size)], []

    def counting(routes: Callable[..., Any]) -> Callable[..., Any]:
        def run(layer: Any, logits: torch.Tensor) -> Any:
            topk_ids, topk_weights = routes(layer, logits)
            if len(topk_ids) == len(requests):
                counts.append(len(topk_ids[:, : layer._moe.top_k].unique()))
            return topk_ids, topk_weights

        return run

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(Runner, "_graph_for", return_value=None))
        for kind in MixtureOfExperts, *MixtureOfExperts.__subclasses__():
            if routes := vars(kind).get("_routes"):
                patches.enter_context(mock.patch.object(kind, "_routes", counting(routes)))
        await timer.measure(requests)
    return {"workload": "experts", "distinct": round(statistics.mean(counts), 1) if counts else None}


def floor_for(config: EngineConfig, model: ModelConfig, gpu_name: str) -> Floor | None:
    """There is none for an unknown card, or for FP8, whose cache and arithmetic floors.py does not describe."""
    card = next((each for each in BYTES_PER_SECOND if each in gpu_name), None)
    formats = config.quantization, config.kv_cache_dtype, model.quantization and model.quantization.format
    return Floor(model, card) if card and "fp8" not in formats else None


async def measure(timer: Timer, config: EngineConfig, name: str, with_kernels: bool) -> dict[str, object]:
    model = config.read_model()
    if name == "experts":
        return await count_experts(timer, model.vocab_size)
    inputs = workloads.built_in(name, model.vocab_size), workloads.tool_results(name, model.vocab_size)
    profiler = profile(activities=[ProfilerActivity.CUDA])
    with recorded_batches() as batches, profiler if with_kernels else contextlib.nullcontext():
        figures = await timer.measure(*inputs)
    line = {"workload": name} | {key: figures[key] for key in ("seconds", "steps", "cached_tokens", "preemptions")}
    if floor := floor_for(config, model, torch.cuda.get_device_name() if torch.cuda.is_available() else ""):
        line["floor"] = round(sum(map(floor.seconds, batches)), 2)
    if with_kernels:
        events = profiler.profiler.kineto_results.events()
        on_device = (each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA)
        times = charged((each.name(), each.start_ns(), each.end_ns()) for each in on_device)
        by_kind = Counter[str]()
        for kernel, nanoseconds in times.items():
            by_kind[short_name(kernel)] += nanoseconds
        line["ms"] = {kind: round(each / 1e6) for kind, each in by_kind.most_common() if each > times.total() / 500}
    return line


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="*", default=SHORT_SET)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--set", action="append", default=[], help="a keyword of the engine")
    parser.add_argument("--kernels", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_intermixed_args()
    settings = {key: json.loads(value) for key, _, value in (each.partition("=") for each in args.set)}
    settings = {"load_format": "dummy", "skip_tokenizer_init": True} | settings
    config = EngineConfig.of(args.model, **settings)
    async with AsyncLLM(args.model, **settings) as llm:
        timer = Timer(llm, args.temperature)
        await timer.warm_up(config.read_model().vocab_size)
        for name in args.workloads:
            print(json.dumps(await measure(timer, config, name, args.kernels)), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
