"""`LLM`, which runs a model inside a Python program."""

import contextlib
import functools
import queue
from collections.abc import Collection, Generator
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from tqdm.auto import tqdm

from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.held_requests import PauseMode
from vattn.runtime.frontend.chat import ChatMixin
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.named_tensors import NamedTensors, update_from_tensors
from vattn.runtime.frontend.pooling import embedding_result, pooling_results, prepare_pooling
from vattn.runtime.frontend.pooling_methods import PoolingMixin
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.pooling import PoolingTask
from vattn.runtime.prompts import Adapters, Params, normalize_prompt, normalize_prompts, with_adapters
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.stats import Stats

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class BaseLLM:
    """The members that `LLM` and `AsyncLLM` share. The constructor's keywords are the fields of `EngineConfig`."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        self._frontend = Frontend(EngineConfig.of(model, **settings))

    @property
    def max_model_len(self) -> int:
        return self._frontend.engine.max_model_len

    @property
    def start_report(self) -> str:
        """How long each phase of the start took, for people to read."""
        return self._frontend.start_report

    @property
    def has_chat_template(self) -> bool:
        return bool(self._frontend.tokenizer and self._frontend.tokenizer.has_chat_template)

    @property
    def is_sleeping(self) -> bool:
        return self._frontend.controls.is_sleeping

    @property
    def is_paused(self) -> bool:
        return self._frontend.controls.is_paused

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Return the model's transformers tokenizer. It is a copy, so changing it does not affect the engine."""
        return self._frontend.need_tokenizer("get_tokenizer()").transformers_copy

    def _params(self, params: Params, lora_request: Adapters) -> Any:
        """As in vLLM, the engine's sampling defaults apply only to a call that gives no SamplingParams."""
        return with_adapters(self._frontend.sampling_defaults.params() if params is None else params, lora_request)

    def _update_weights(self, named_tensors: NamedTensors) -> None:
        update_from_tensors(self._frontend.weight_updates, named_tensors, self._frontend.config.runs_in_process)

    def stats(self) -> Stats:
        return self._frontend.engine.stats()

    def close(self) -> None:
        """Stop the engine and free all its memory. Requests that are still running raise EngineError."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LLM(BaseLLM, ChatMixin, PoolingMixin):
    """A model with blocking methods. Requests from several threads are batched together."""

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True, lora_request: Adapters = None
    ) -> list[RequestOutput]:
        """Return one result for each prompt, in order. If any prompt is refused, none runs."""
        generations = self._frontend.prepare_all(
            normalize_prompts(prompts, self._params(sampling_params, lora_request))
        )
        results, num_tokens = [generation.empty_output() for generation in generations], 0
        # disable=None shows the bar only on a terminal or in a notebook.
        bar = tqdm(total=len(results), unit="prompt", disable=None if use_tqdm else True)
        with bar, contextlib.closing(self._stream_outputs(generations, streaming=False)) as pieces:
            for index, piece in pieces:
                results[index].add(piece)
                num_tokens += sum(len(output.token_ids) for output in piece.outputs)
                if piece.finished and not bar.disable:
                    rate = num_tokens / max(bar.format_dict["elapsed"], 1e-3)
                    bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
                    bar.update()
        return results

    def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None, *, lora_request: LoRARequest | None = None
    ) -> Generator[RequestOutput, None, None]:
        """Yield the output of one prompt or conversation in pieces. Closing or dropping the stream aborts it."""
        generation = self._frontend.prepare(*normalize_prompt(prompt, self._params(sampling_params, lora_request)))

        def pieces() -> Generator[RequestOutput, None, None]:
            with contextlib.closing(self._stream_outputs([generation], streaming=True)) as indexed_pieces:
                yield from (piece for _, piece in indexed_pieces)

        return pieces()

    def reset_prefix_cache(self) -> None:
        self._frontend.engine.reset_prefix_cache()

    def sleep(self, level: int | None = None, mode: PauseMode = "wait") -> None:
        """Free the device's memory. Level 1 keeps the weights in host memory, 2 drops them, and 0 only pauses.

        By default they are dropped, unless they have been updated. `mode` is as for `pause_generation`.
        """
        self._frontend.controls.sleep(level, mode)

    def wake_up(self, tags: Collection[str] | None = None) -> bool:
        """Wake only what `tags` name, of "weights" and "kv_cache", or else all. Returns whether it is fully awake."""
        return self._frontend.controls.wake_up(tags)

    def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Run nothing until `resume_generation`. Its requests are aborted, waited for, or kept to go on then."""
        self._frontend.controls.pause(mode, clear_cache)

    def resume_generation(self) -> None:
        self._frontend.controls.resume()

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Replace weights by whole tensors from any device, under their names in the checkpoint.

        Running requests finish first, new ones wait, and the prefix cache is emptied.
        """
        self._update_weights(named_tensors)

    def _pool(self, task: PoolingTask, use_tqdm: bool) -> list[Any]:
        prompts = prepare_pooling(self._frontend, task)
        results: list[Any] = [None] * len(prompts)
        with contextlib.closing(self._stream_outputs(prompts, streaming=False)) as pieces:
            for index, output in tqdm(pieces, total=len(prompts), unit="prompt", disable=None if use_tqdm else True):
                results[index] = embedding_result(output) if task.queries is None else output
        return results if task.queries is None else list(pooling_results(task, results))

    def _stream_outputs(
        self, generations: list[Generation], streaming: bool
    ) -> Generator[tuple[int, RequestOutput], None, None]:
        """Submit the generations and yield their pieces, each with its generation's index."""
        ready: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index, generation in enumerate(generations):
            generation.set_listener(functools.partial(ready.put, index), streaming)
        unfinished = len(generations)
        try:
            self._frontend.submit(generations)
            while unfinished:
                index = ready.get()
                if piece := generations[index].read():
                    unfinished -= piece.finished
                    yield index, piece
        finally:
            for generation in generations:
                generation.abort()
