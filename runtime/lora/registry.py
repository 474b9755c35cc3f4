"""The adapters in the driver's memory: those with a name that clients use, and the latest others."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from safetensors.torch import save
from torch import Tensor

from vattn.kvmem.geometry import SIDE_SLOT_BYTES
from vattn.kvmem.sizes import format_size
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, InvalidRequestError, UnknownModelError
from vattn.runtime.lora.peft_files import LoraModule, read_adapter
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.scheduling.adapters import Adapter
from vattn.workers.spec.weights.lora import adapter_elements
from vattn.workers.spec.weights.manifest import WeightManifest

MAX_ADAPTER_BYTES = SIDE_SLOT_BYTES * 3 // 4  # It must also fit a step's message, beside the step's prompts.

_Key = tuple[str, int, str]


@dataclass(frozen=True)
class _NamedRequest(LoRARequest):
    """It holds its adapter, so a call that has found the name is not affected by an unload, and reads no file."""

    adapter: Adapter = field(kw_only=True, compare=False, repr=False)


class AdapterRegistry:
    """Any thread may call it. A request keeps its adapter alive, so nothing here can change a running request."""

    def __init__(self, config: EngineConfig, manifest: WeightManifest, dtype: str) -> None:
        self._config, self._manifest, self._dtype = config, manifest, getattr(torch, dtype)
        self._adaptable = {module for linears in manifest.linears for each in linears for module in each.modules}
        if not self._adaptable:
            raise ConfigError(f"vattn cannot apply LoRA adapters to {config.model}. Leave out --enable-lora.")
        self._named: dict[str, _NamedRequest] = {}
        self._latest: OrderedDict[_Key, Adapter] = OrderedDict()
        self._lock = threading.Lock()
        for name, path in config.adapter_paths.items():
            try:
                self.add(name, path, replace=False)
            except InvalidRequestError as error:
                raise ConfigError(str(error)) from error

    @property
    def named(self) -> dict[str, LoRARequest]:
        return dict(self._named)

    def add(self, name: str, path: str, replace: bool) -> None:
        """Give an adapter a name. If it cannot be read, one that has the name already stays."""
        request = _NamedRequest(name, 0, path, adapter=self._read(LoRARequest(name, 0, path)))
        with self._lock:
            if name in self._named and not replace:
                raise InvalidRequestError(f"There is an adapter {name!r} already. To replace it, set load_inplace.")
            self._named[name] = request

    def remove(self, name: str) -> None:
        if not self._named.pop(name, None):
            raise UnknownModelError(f"There is no adapter {name[:200]!r}.")

    def get(self, request: LoRARequest) -> Adapter:
        if isinstance(request, _NamedRequest):
            return request.adapter
        key = request.lora_name, request.lora_int_id, request.lora_path
        with self._lock:
            if request.load_inplace or key not in self._latest:
                self._latest[key] = self._read(request)
            self._latest.move_to_end(key)
            if len(self._latest) > (self._config.max_cpu_loras or self._config.max_loras):
                self._latest.popitem(last=False)
            return self._latest[key]

    def _read(self, request: LoRARequest) -> Adapter:
        try:
            return self._adapter(read_adapter(request.lora_path))
        except ConfigError as error:
            raise InvalidRequestError(f"The adapter {request.lora_name[:200]!r} cannot be used. {error}") from error

    def _adapter(self, modules: Sequence[LoraModule]) -> Adapter:
        tensors: dict[str, Tensor] = {}
        ranks: dict[str, int] = {}
        for module in modules:
            if not (name := self._checked_name(module)):
                continue
            a, b = module.a.to(self._dtype), (module.b.float() * module.scaling).to(self._dtype)
            if not (a.isfinite().all() and b.isfinite().all()):
                raise ConfigError(f"Its values for {module.name} are not finite in {self._dtype}.")
            tensors[f"{name}.A"], tensors[f"{name}.B"], ranks[name] = a, b, len(a)
        if not tensors:
            raise ConfigError("It changes no layer of this model.")
        size = self._dtype.itemsize * max(adapter_elements(linears, ranks) for linears in self._manifest.linears)
        data = save(tensors)
        if (larger := max(size, len(data))) > MAX_ADAPTER_BYTES:
            raise ConfigError(f"It takes {format_size(larger)}, and the most is {format_size(MAX_ADAPTER_BYTES)}.")
        return Adapter(hashlib.sha256(data).digest(), data, size)

    def _checked_name(self, module: LoraModule) -> str | None:
        """The name of the module's weight, or None if the module has no bearing on the output."""
        manifest, weight = self._manifest, f"{module.name}.weight"
        if not (name := manifest.find(weight)) and manifest.may_ignore(weight):
            return None
        if name not in self._adaptable:
            raise ConfigError(
                f"It changes {module.name[:200]}, which {self._config.model} "
                + ("cannot take an adapter in. " if name or ".experts" in weight else "does not have. ")
                + "Adapters work in the language model's attention, Gated DeltaNet and dense MLP layers."
            )
        rank, (outputs, inputs) = len(module.a), manifest.shapes[name]
        if (module.a.shape, module.b.shape) != ((rank, inputs), (outputs, rank)):
            raise ConfigError(
                f"Its matrices for {module.name} have the shapes {list(module.a.shape)} and {list(module.b.shape)}, "
                f"but that layer has {inputs} inputs and {outputs} outputs. Was it trained for another model?"
            )
        if rank > self._config.max_lora_rank:
            raise ConfigError(f"Its rank is {rank}, and --max-lora-rank is {self._config.max_lora_rank}.")
        return name
