"""A weight update from a trainer's own tensors, as `LLM.update_weights` takes them."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import Tensor

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.executors.tensor_messages import tensor_messages
from vattn.runtime.frontend.weight_updates import WeightUpdates
from vattn.runtime.sampling_params import brief
from vattn.workers.spec.weights.manifest import WeightManifest

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def update_from_tensors(updates: WeightUpdates, given: NamedTensors, in_process: bool) -> None:
    """A collection is checked whole before anything changes. A generator's tensors are written one by one."""
    updates.check_possible()
    pairs = given.items() if isinstance(given, Mapping) else given
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | bytes):
        raise InvalidRequestError(f"update_weights takes pairs of a name and a tensor, not {brief(given)}.")
    batches = [_checked(updates, pairs)] if isinstance(pairs, Collection) else (_checked(updates, [p]) for p in pairs)
    with updates.none_in_progress():
        updates.start()
        try:
            for tensors in filter(None, batches):
                for nth, message in enumerate(tensor_messages(tensors, in_process)):
                    # Only the first names them. So if the workers are lost after that, none of them counts as written.
                    updates.write(() if nth else tensors, lambda _: message)  # noqa: B023 (it is called at once)
            updates.finish()
        finally:
            updates.abandon()


def _checked(updates: WeightUpdates, pairs: Iterable[object]) -> dict[str, Tensor]:
    tensors = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Tensor)):
            raise InvalidRequestError(f"update_weights takes pairs of a name and a tensor, not {brief(pair)}.")
        if pair[1].is_meta or hasattr(pair[1], "full_tensor"):
            raise InvalidRequestError(f"{brief(pair[0])} is sharded or has no values. Gather the whole tensor first.")
        for name, tensor in by_expert(updates.manifest, pair[0], pair[1].detach()):
            if found := updates.checked_name(name, tensor.shape, str(tensor.dtype).removeprefix("torch.")):
                tensors[found] = tensor
    return tensors


def by_expert(manifest: WeightManifest, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """transformers stacks a layer's experts in memory, although most checkpoints have tensors for each."""
    experts, _, matrix = str(name).rpartition(".")
    parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(matrix)
    if not (parts and tensor.dim() == 3 and manifest.find(f"{experts}.0.{parts[0]}.weight")):
        yield name, tensor
        return
    for expert, matrices in enumerate(tensor):
        for part, values in zip(parts, matrices.chunk(len(parts)), strict=False):
            yield f"{experts}.{expert}.{part}.weight", values
