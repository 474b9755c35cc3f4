"""/v1/models, and /v1/models/{model}."""

from collections.abc import Sequence

from vattn.runtime.api.calls.adapter import check_model_name
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.frontend.processor import Frontend

MODELS_PATH = "/v1/models"


def describe_models(path: str, frontend: Frontend, model_names: Sequence[str], created: int) -> Json:
    """The card of the model that the path names, or else the list of all."""
    card = {"object": "model", "created": created, "owned_by": "vattn", "root": frontend.config.model}
    card["max_model_len"] = frontend.engine.max_model_len
    if name := path.removeprefix(MODELS_PATH).removeprefix("/"):
        check_model_name(name, model_names)
        return {"id": name, **card}
    return {"object": "list", "data": [{"id": name, **card} for name in model_names]}
