"""What a call asks for, whichever protocol it came in."""

from collections.abc import Sequence
from dataclasses import dataclass

from vattn.runtime.pooling import PoolingTask
from vattn.runtime.prompts import Chat, Prompt
from vattn.runtime.sampling_params import SamplingParams


@dataclass(frozen=True)
class CallRequest:
    prompts: Sequence[tuple[Prompt, SamplingParams]]
    stream: bool = False  # The response is sent as it is generated.
    whole_choices: bool = False  # Even in a stream, nobody waits for a choice's tokens before it finishes.
    truncate_to: int | None = None  # Keep this many tokens from the end of each prompt; -1 keeps all that fit.
    add_special_tokens: bool = True
    request_ids: Sequence[str] = ()  # A label for each prompt, by which it can be aborted.
    score_only: bool = False  # Only the prompt is wanted. The engine still samples one token, which is dropped.
    prompt_in_each_choice: bool = False  # The response repeats the prompt, once for each of its n choices.
    pooling: PoolingTask | None = None  # A call for embeddings or scores has this in place of all the above.

    @property
    def num_prompts(self) -> int:
        return len(self.pooling.inputs if self.pooling else self.prompts)

    @property
    def num_choices(self) -> int:
        return self.num_prompts if self.pooling else sum(params.n for _, params in self.prompts)

    @property
    def may_need_grammar(self) -> bool:
        return any(
            params.structured_outputs or (isinstance(prompt, Chat) and prompt.tools) for prompt, params in self.prompts
        )
