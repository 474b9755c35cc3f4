"""/v1/models."""

from collections.abc import Sequence

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.frontend.processor import Frontend


def model_list(frontend: Frontend, model_names: Sequence[str], created: int) -> Json:
    card = {"object": "model", "created": created, "owned_by": "vattn", "root": frontend.config.model}
    limit = frontend.engine.max_model_len
    return {"object": "list", "data": [{"id": name, **card, "max_model_len": limit} for name in model_names]}
