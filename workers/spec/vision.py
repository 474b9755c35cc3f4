"""What the driver and the workers know of a model that takes images."""

import copy
import logging
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vattn.workers.spec.errors import ConfigError, one_line
from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.files import Json, read_json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

log = logging.getLogger(__name__)

DEFAULT_MAX_IMAGES = 999  # in a prompt, as in vLLM


class Processor(NamedTuple):
    # module:Class, in transformers.models. The top-level names of transformers 5.17 wrongly ask for torchvision.
    name: str
    options: tuple[str, ...]  # what --mm-processor-kwargs may set


PROCESSORS = {  # by `Family.vision`
    "smolvlm": Processor(
        "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil", ("size", "do_image_splitting")
    ),
    "qwen": Processor(
        "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil", ("size", "min_pixels", "max_pixels")
    ),
    "gemma3": Processor("gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil", ()),
    "gemma4": Processor("gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil", ("max_soft_tokens",)),
}


class VisionSettings(NamedTuple):
    max_images: int = DEFAULT_MAX_IMAGES  # 0 leaves the vision tower out
    processor_kwargs: Json | None = None


@dataclass(frozen=True)
class VisionConfig:
    kind: str  # `Family.vision`
    model_type: str
    max_images: int
    config_json: Json = field(compare=False, repr=False)
    processor_json: Json = field(compare=False, repr=False)  # with the user's changes

    @property
    def is_bidirectional(self) -> bool:
        """Whether an image's tokens all attend to each other in some layers. Then no chunk may end inside one."""
        return self.is_bidirectional_with(window=1)

    def is_bidirectional_with(self, window: int | None) -> bool:
        """The same for the layers with that sliding window. The larger Gemma 4 models do so only in those with one."""
        text = self.config_json.get("text_config") or {}
        return self.kind == "gemma3" or (bool(window) and text.get("use_bidirectional_attention") == "vision")

    def transformers_config(self) -> "PreTrainedConfig":
        from transformers import CONFIG_MAPPING

        config: PreTrainedConfig = CONFIG_MAPPING[self.model_type].from_dict(copy.deepcopy(self.config_json))
        return config

    def image_processor(self) -> Any:
        try:
            processor_class = pkgutil.resolve_name(f"transformers.models.{PROCESSORS[self.kind].name}")
            return processor_class(**copy.deepcopy(self.processor_json))
        except Exception as error:  # Its validation raises many kinds.
            raise processor_error(error) from error


def processor_error(cause: Exception) -> ConfigError:
    return ConfigError(
        f"The model's image processor does not work: {one_line(cause)} See its preprocessor_config.json and "
        "--mm-processor-kwargs, or pass --language-model-only."
    )


def read_vision_config(folder: Path, raw: Json, architecture: str, settings: VisionSettings) -> VisionConfig | None:
    """None if the model is to take only text. So it is if the checkpoint has no settings for an image processor."""
    family = FAMILIES.get(architecture)
    if not (family and family.vision and raw.get("vision_config") and settings.max_images):
        return None
    if (saved := _saved_processor(folder)) is None:
        return None
    given, options = settings.processor_kwargs or {}, PROCESSORS[family.vision].options
    if others := sorted(given.keys() - options):
        taken = ", ".join(options) or "none"
        log.warning("Ignored in --mm-processor-kwargs: %s. This model takes %s.", ", ".join(others), taken)
    if "size" in given:  # These are older names for its two numbers, and would win over it.
        saved = {key: value for key, value in saved.items() if key not in ("min_pixels", "max_pixels")}
    # The tower's memory is reserved for the largest image that resizing can give, so resizing is never off.
    processor_json = saved | {key: given[key] for key in options if key in given} | {"do_resize": True}
    return VisionConfig(family.vision, family.model_type, settings.max_images, raw, processor_json)


def _saved_processor(folder: Path) -> Json | None:
    """transformers 5 saves these settings inside processor_config.json, and earlier versions in a file of their own."""
    nested, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    if nested.exists() and isinstance(saved := read_json(nested).get("image_processor"), dict):
        return saved
    return read_json(own) if own.exists() else None
