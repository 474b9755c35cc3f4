"""/v1/load_lora_adapter and /v1/unload_lora_adapter."""

import asyncio
from collections.abc import Mapping
from typing import ClassVar

from vattn.runtime.api.calls.validation import RequestModel, Switch, Text, parse_json, validate
from vattn.runtime.api.common.directory import ModelDirectory, ServedModel
from vattn.runtime.api.common.limits import check_label
from vattn.runtime.errors import InvalidRequestError, UnknownModelError
from vattn.runtime.sampling_params import brief


class LoadBody(RequestModel):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"is_3d_lora_weight": (False,)}

    lora_name: Text
    lora_path: Text
    load_inplace: Switch = False


class UnloadBody(RequestModel):
    ignored: ClassVar[frozenset[str]] = frozenset({"lora_int_id"})

    lora_name: Text


class AdapterRoutes:
    def __init__(self, directory: ModelDirectory) -> None:
        self._directory = directory
        self._changing = asyncio.Lock()  # A load holds a thread, and no other may take its name meanwhile.

    async def load(self, body: bytes, model: str | None) -> str:
        given = validate(LoadBody, parse_json(body))
        name, path = given.lora_name, given.lora_path
        for field, value in ("lora_name", name), ("lora_path", path):
            check_label(field, value)
            if not (value and value.isprintable()):
                raise InvalidRequestError(f"{field} must be printable text that is not empty, not {brief(value)}.")
        async with self._changing:
            base = self._base(model)
            for other in self._directory.all():
                if name in other.names and not (other.adapter and other.number == base.number):
                    owner = f"an adapter of {other.parent}" if other.adapter else "a model"
                    raise InvalidRequestError(f"{brief(name)} is the name of {owner}. Choose another lora_name.")
            await asyncio.to_thread(base.frontend.need_adapters().add, name, path, given.load_inplace)
        return f"Success: LoRA adapter '{name}' added successfully."

    async def unload(self, body: bytes, model: str | None) -> str:
        name = validate(UnloadBody, parse_json(body)).lora_name
        async with self._changing:
            models = [self._directory.resolve(model)] if model else self._directory.models()
            if not (base := next((each for each in models if name in each.adapters), None)):
                raise UnknownModelError(f"There is no adapter {brief(name)}.")
            base.frontend.need_adapters().remove(name)
        return f"Success: LoRA adapter '{name}' removed successfully."

    def _base(self, model: str | None) -> ServedModel:
        """Models of one shape can take each other's adapters, so a guess would go unnoticed."""
        if model:
            return self._directory.resolve(model)
        if len(models := [each for each in self._directory.models() if each.frontend.adapters]) != 1:
            names = ", ".join(each.name for each in models)
            raise InvalidRequestError(f"Say with ?model=NAME whose adapter this is. These take adapters: {names}.")
        return models[0]
