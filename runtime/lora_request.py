"""How a caller names a LoRA adapter."""

import os
from dataclasses import dataclass

from vattn.runtime.errors import InvalidRequestError


@dataclass(frozen=True)
class LoRARequest:
    """As in vLLM. An adapter is read when its name, id and path first come together, or with `load_inplace` anew."""

    lora_name: str
    lora_int_id: int
    lora_path: str  # a folder that PEFT has saved, or a name on the Hub
    base_model_name: str | None = None  # only a label
    load_inplace: bool = False

    def __post_init__(self) -> None:
        has_path = isinstance(self.lora_path, str | os.PathLike) and str(self.lora_path)
        if not (isinstance(self.lora_name, str) and isinstance(self.lora_int_id, int) and has_path):
            raise InvalidRequestError("LoRARequest takes a name, a whole number as its id, and a path.")
        object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
