"""/v1/models, and /v1/models/{model}."""

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.common.directory import ModelDirectory, ServedModel

MODELS_PATH = "/v1/models"


def describe_models(path: str, directory: ModelDirectory, created: int) -> Json:
    """The card of the model that the path names, or else the list of all."""

    def card(name: str, model: ServedModel) -> Json:
        fields = {"id": name, "object": "model", "created": created, "owned_by": "vattn"}
        root = model.adapter.lora_path if model.adapter else model.frontend.config.model
        return fields | {"root": root, "parent": model.parent, "max_model_len": model.frontend.engine.max_model_len}

    if name := path.removeprefix(MODELS_PATH).removeprefix("/"):
        return card(name, directory.resolve(name))
    return {"object": "list", "data": [card(name, model) for model in directory.all() for name in model.names]}
