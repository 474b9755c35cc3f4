"""How an engine speculates, once --speculative-config has been checked against the model."""

from dataclasses import dataclass

from vattn.workers.spec.model_config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str
    max_drafts: int  # for one request in one step
    adaptive: bool = True
    synthetic_length: float | None = None  # the mean tokens a step, if drafts are accepted whatever they are
    model: ModelConfig | None = None  # the drafter's own layers, if it has any
    reads_next_token: bool = False  # the drafter's K and V at a position also depend on the token after it
    catches_up: bool = False  # the drafter computes its K and V from tokens alone, and only when drafts are wanted
    longest_ngram: int = 5
    # EAGLE-3's.
    tapped_layers: tuple[int, ...] = ()  # the target's layers whose inputs it reads
    draft_vocab_size: int = 0
    norm_before_residual: bool = False
