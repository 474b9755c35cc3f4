"""Puts a trainer's tensors into messages for the workers."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from vattn.protos.worker_pb2 import WeightUpdate
from vattn.workers.updates.tensors import by_reference, by_value


def tensor_messages(tensors: Mapping[str, Tensor], in_process: bool) -> Iterator[WeightUpdate]:
    """The workers must have answered each message before the next is taken."""
    if in_process:
        with by_reference(tensors) as message:
            yield message
    else:
        yield from by_value(tensors)
