"""How a server's clients name an adapter. The gRPC client imports this, so it must not load torch."""

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import SamplingParams, checked_text


def adapter_name(params: SamplingParams) -> str | None:
    """Only the name of a `lora_request` counts on a server, which never reads a path for a request."""
    if not (request := params.lora_request):
        return None
    if request.load_inplace:
        raise InvalidRequestError("A request cannot make a server read an adapter again. Use /v1/load_lora_adapter.")
    return checked_text("lora_name", request.lora_name)
