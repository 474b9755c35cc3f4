"""What the bodies and the responses of the three routes share."""

import time
import uuid
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, NonNegativeInt, SkipValidation

from vattn.runtime.api.calls.adapter import CallBody, CallContext
from vattn.runtime.api.calls.events import Usage
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.validation import Switch, must_be, within
from vattn.runtime.api.common.limits import check_label, check_prompt_count
from vattn.runtime.api.openai.fields import Count, Label
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.pooling import Input, PoolingParams, PoolingTask, normalize_inputs
from vattn.runtime.sampling_params import NUMBERS, Bounds

OneInput = str | Annotated[list[Count], Field(min_length=1)]
Inputs = SkipValidation[OneInput | Annotated[list[OneInput], Field(min_length=1)]]


class PoolingBody(CallBody):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "instruction": ("",),
        "max_tokens_per_doc": (0,),
        "max_tokens_per_query": (0,),
        "messages": (),
        "mm_processor_kwargs": ({},),
        "stream": (False,),
    }
    ignored: ClassVar[frozenset[str]] = frozenset({"seed", "user"})

    request_id: Label | None = None
    truncate_prompt_tokens: Annotated[int, within(Bounds(int, -1))] | None = None
    truncation_side: Annotated[Literal["left", "right"], must_be("left or right")] | None = None
    use_activation: Switch | None = None
    priority: Annotated[int, within(NUMBERS["priority"])] = 0
    cache_salt: Label | None = None

    def task(
        self,
        inputs: list[Input],
        queries: list[Input] | None = None,
        params: PoolingParams | None = None,
        add_special_tokens: bool = True,
    ) -> PoolingTask:
        check_label("cache_salt", self.cache_salt)
        return PoolingTask(
            inputs,
            queries,
            params or PoolingParams(use_activation=self.use_activation),
            self.truncate_prompt_tokens,
            self.truncation_side,
            add_special_tokens,
            self.priority,
            self.cache_salt,
        )

    def response_fields(self, id_prefix: str, context: CallContext) -> Json:
        check_label("request_id", request_id := self.request_id or context.request_id)
        response_id = f"{id_prefix}-{request_id or uuid.uuid4().hex}"
        return {"id": response_id, "object": "list", "created": int(time.time()), "model": context.model_name}


def read_inputs(name: str, given: Any, context: CallContext) -> list[Input]:
    """A field that holds one input or a list of them."""
    if context.limits and isinstance(given, list) and given and not isinstance(given[0], int | float):
        check_prompt_count(context.limits, len(given))  # Before any time is spent on them.
    try:
        inputs = normalize_inputs(given)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"In {name}: {error}") from None
    if not inputs:
        raise InvalidRequestError(f"{name} must not be an empty list.")
    return inputs


def usage_json(usage: Usage) -> Json:
    return {"prompt_tokens": usage.prompt_tokens, "completion_tokens": 0, "total_tokens": usage.prompt_tokens}


class PoolingUsage(BaseModel):
    prompt_tokens: NonNegativeInt
    total_tokens: NonNegativeInt


class PoolingResponse(BaseModel):
    """For /openapi.json."""

    id: str
    model: str
    usage: PoolingUsage
