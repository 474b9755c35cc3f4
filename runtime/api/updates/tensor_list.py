"""The names, types and shapes that a trainer announces, and the model's weights that each such tensor holds."""

import math
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator

from vattn.runtime.api.calls.validation import RequestModel, Text, within
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend.named_tensors import by_expert
from vattn.runtime.frontend.weight_updates import WeightUpdates
from vattn.runtime.sampling_params import Bounds, brief
from vattn.workers.spec.weights.transfer import SentTensor, Weight

MAX_TENSOR_ELEMENTS = 2**40
DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}


class TensorList(RequestModel):
    names: list[Text] = Field(default_factory=list)
    dtype_names: list[Text] = Field(default_factory=list)
    shapes: list[list[Annotated[int, within(Bounds(int, 0, 2**24))]]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _describes_tensors(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            counts = f"{len(self.names)}, {len(self.dtype_names)} and {len(self.shapes)}"
            raise InvalidRequestError(f"names, dtype_names and shapes must be equally long, but they have {counts}.")
        for name, dtype, shape in zip(self.names, self.dtype_names, self.shapes, strict=True):
            if dtype not in DTYPES:
                raise InvalidRequestError(f"{brief(name)} has the type {brief(dtype)}, which is not one of torch's.")
            if len(shape) > 8 or math.prod(filter(None, shape)) > MAX_TENSOR_ELEMENTS:
                raise InvalidRequestError(f"{brief(name)} has the shape {brief(shape)}, which is too large.")
        return self

    def unchecked(self) -> list[SentTensor]:
        """The tensors, without the weights that they hold. The workers would receive these and drop them."""
        return [
            SentTensor(dtype=dtype, size=math.prod(shape) * DTYPES[dtype].itemsize, weights=[])
            for dtype, shape in zip(self.dtype_names, self.shapes, strict=True)
        ]

    def checked(self, updates: WeightUpdates) -> list[SentTensor]:
        tensors = self.unchecked()
        for tensor, sent_name, shape in zip(tensors, self.names, self.shapes, strict=True):
            for name, view in by_expert(updates.manifest, sent_name, torch.empty(shape, device="meta")):
                if found := updates.checked_name(name, view.shape, tensor["dtype"]):
                    tensor["weights"].append(Weight(name=found, shape=[*view.shape], offset=int(view.storage_offset())))
        return tensors
