"""Tries a small random model of every causal LM in transformers. Each must be right, or be refused with its cause.

Usage: python -m benchmarks.architectures [MODEL_TYPE ...]

A model runs on the CPU in float32: three prompts together, in chunks, then decoding, then a prompt that hits the prefix
cache. Its log-probabilities must be those of transformers' eager attention over each whole sequence. A model that is
refused must be refused in bfloat16 too, where vattn's own check at the start has to allow for rounding.

A model that is right on the Transformers fallback is loaded again, to see what it goes without: our layers,
--quantization fp8, or CUDA graphs.

It prints a line for each model, and then the counts. The exit status is 1 if any is wrong or has crashed.
"""

import argparse
import contextlib
import gc
import importlib
import json
import logging
import multiprocessing
import random
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple, cast

import torch
import transformers
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.small_models import VOCAB_SIZE, save_small_model
from vattn import LLM, ConfigError, RequestOutput, SamplingParams
from vattn.runtime.config import EngineConfig
from vattn.runtime.executors.settings import worker_config
from vattn.workers.execution.loader import load_model
from vattn.workers.fallback.model import TransformersModel
from vattn.workers.shard import Shard
from vattn.workers.spec.errors import one_line
from vattn.workers.spec.model_config import read_model_config

TOLERANCE = 1e-3
TIMEOUT_SECONDS = 120
PROMPT_LENGTHS, OUTPUT_TOKENS = (70, 5, 41), 8
PRELOADED = ("vattn.workers.execution.worker", "torch._dynamo")


class Outcome(NamedTuple):
    verdict: Literal["right, as a family", "right, on the fallback", "refused", "not tried", "wrong", "crashed"]
    detail: str
    lacks: tuple[tuple[str, str], ...] = ()  # on the fallback: each feature that it goes without, and why


def try_model(model_type: str, folder: Path) -> Outcome:
    try:
        model_class = save_small_model(model_type, folder)
        reference = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        if not _logprobs(reference, list(range(max(PROMPT_LENGTHS) + 3 * OUTPUT_TOKENS))).isfinite().all():
            raise ValueError("transformers' logits are not finite")
    except Exception as error:
        return _try_default_config(model_type, folder) or Outcome("not tried", one_line(error)[:200])
    try:
        llm = _start(folder, "float32")
    except ConfigError as error:
        cause = _cause(error, folder)
        with contextlib.suppress(ConfigError), _start(folder, "bfloat16"):
            return Outcome("wrong", f"It starts in bfloat16, but not in float32: {cause}")
        return Outcome("refused", cause)
    with llm:
        results = _generate(llm)
    if not results[-1].num_cached_tokens:
        return Outcome("wrong", "The last prompt missed the prefix cache.")
    worst = torch.cat([_errors(reference, result) for result in results]).max().item()
    if not worst <= TOLERANCE:
        return Outcome("wrong", f"off by {worst:.1e}")
    if read_model_config(str(folder)).runs_on_transformers:
        return Outcome("right, on the fallback", f"within {worst:.1e}", _lacks(folder))
    return Outcome("right, as a family", f"within {worst:.1e}")


@torch.inference_mode()
def _lacks(folder: Path) -> tuple[tuple[str, str], ...]:
    def load(quantization: str | None) -> TransformersModel:
        config = EngineConfig.of(str(folder), quantization=quantization)
        return cast(TransformersModel, load_model(worker_config(config, config.read_model(), "cpu"), Shard(), None))

    try:
        model, refusal = load("fp8"), None
    except ConfigError as error:
        model, refusal = load(None), _cause(error, folder)
    causes = {"our layers": model.swap_problem, "quantisation": refusal, "CUDA graphs": model.capture_problem()}
    return tuple((feature, cause) for feature, cause in causes.items() if cause)


def _try_default_config(model_type: str, folder: Path) -> Outcome | None:
    """For a model of which transformers can run no small one. vattn may still refuse it by its config alone."""
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    try:
        read_model_config(str(folder))
    except ConfigError as error:
        if not error.__cause__:  # otherwise transformers does not take its own defaults
            return Outcome("refused", _cause(error, folder))
    return None


def _cause(error: ConfigError, folder: Path) -> str:
    return str(error).replace(str(folder), "It").partition("; vattn runs")[0]


def _start(folder: Path, dtype: str) -> LLM:
    return LLM(folder, device="cpu", dtype=dtype, page_size=4096, max_num_batched_tokens=32, max_model_len=128)


def _generate(llm: LLM) -> list[RequestOutput]:
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB_SIZE), k=length) for length in PROMPT_LENGTHS]
    sampling = {"seed": 0, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "logprobs": 5}
    results = llm.generate(prompts, SamplingParams(**sampling, prompt_logprobs=5))
    next_turn = [*prompts[0], *results[0].outputs[0].token_ids, *prompts[1]]
    return [*results, *llm.generate([next_turn], SamplingParams(**sampling))]


def _errors(reference: PreTrainedModel, result: RequestOutput) -> torch.Tensor:
    """How far each log-probability in the result is from transformers'."""
    prompt, (output,) = result.prompt_token_ids, result.outputs
    theirs = _logprobs(reference, [*prompt, *output.token_ids])
    entries = [*enumerate((result.prompt_logprobs or [])[1:]), *enumerate(output.logprobs, len(prompt) - 1)]
    return torch.tensor(
        [ours.logprob - theirs[row, token] for row, entry in entries for token, ours in entry.items()]
    ).abs()


@torch.no_grad()
def _logprobs(model: PreTrainedModel, token_ids: list[int]) -> torch.Tensor:
    """[tokens, vocabulary]: row i predicts token i + 1."""
    return model(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0].float().log_softmax(-1)


def try_in_subprocess(model_type: str) -> Outcome:
    """A fork needs no imports of its own, and a model that ends its process does not end the others'."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        process = context.Process(target=_send_outcome, args=(model_type, Path(folder), sender))
        with sender:
            process.start()
        try:
            return receiver.recv() if receiver.poll(TIMEOUT_SECONDS) else Outcome("crashed", "It did not end.")
        except EOFError:
            return Outcome("crashed", "Its process died.")
        finally:
            process.kill()
            process.join()


def _send_outcome(model_type: str, folder: Path, sender: Connection) -> None:
    try:
        sender.send(try_model(model_type, folder))
    except Exception:
        sender.send(Outcome("crashed", traceback.format_exc()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    model_types = parser.parse_args().model_types
    if unknown := set(model_types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal LM of type {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # or each fork would copy every page as it collects garbage
    by_verdict, by_lack = defaultdict(list), defaultdict(list)
    for model_type in model_types:
        verdict, detail, lacks = try_in_subprocess(model_type)
        by_verdict[verdict].append(model_type)
        print(f"{model_type:28} {verdict:24} {detail}", flush=True)
        for feature, cause in lacks:
            by_lack[feature].append(model_type)
            print(f"{'':28} {f'without {feature}':24} {cause}", flush=True)
    gc.unfreeze()
    for feature, names in sorted(by_lack.items()):
        print(f"\n{len(names)} on the fallback without {feature}: {', '.join(names)}")
    print(f"\n{len(model_types)} model types of transformers {transformers.__version__}")
    for verdict, names in sorted(by_verdict.items()):
        print(f"{len(names):4} {verdict}: {', '.join(names)}")
    sys.exit("wrong" in by_verdict or "crashed" in by_verdict)


if __name__ == "__main__":
    main()
