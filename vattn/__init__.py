"""vattn: an LLM serving runtime whose KV cache lives in virtual memory."""

import importlib
from typing import TYPE_CHECKING, Any

from vattn.runtime.errors import (
    AuthenticationError,
    ConfigError,
    DeadlineExceededError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    VattnError,
)
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    ToolCall,
)
from vattn.runtime.pooling import PoolingParams
from vattn.runtime.prompts import Chat
from vattn.runtime.sampling_params import SamplingParams, StructuredOutputsParams
from vattn.runtime.version import __version__

if TYPE_CHECKING:
    from vattn.client.asynchronous import AsyncClient
    from vattn.client.blocking import Client
    from vattn.runtime.frontend.async_llm import AsyncLLM
    from vattn.runtime.frontend.llm import LLM

__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncLLM",
    "AuthenticationError",
    "Chat",
    "Client",
    "CompletionOutput",
    "ConfigError",
    "DeadlineExceededError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineError",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "OverloadedError",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "ToolCall",
    "UnavailableError",
    "VattnError",
    "__version__",
]

# Imported on first use, so that `import vattn` loads neither torch nor gRPC.
_LAZY = {
    "LLM": "vattn.runtime.frontend.llm",
    "AsyncLLM": "vattn.runtime.frontend.async_llm",
    "Client": "vattn.client.blocking",
    "AsyncClient": "vattn.client.asynchronous",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'vattn' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
