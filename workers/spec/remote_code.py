"""Models that transformers does not know, and that bring their own Python code. It runs only if the user says so."""

from pathlib import Path
from typing import TYPE_CHECKING

from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.files import SMALL_FILES, Json, in_plain_utf8, locate

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def locate_code(name: str, revision: str | None, trusted: bool) -> Path:
    """The folder with the model's small files. Its code is not even fetched unless it is trusted."""
    return locate(name, revision, [*SMALL_FILES, "*.py"] if trusted else SMALL_FILES)


def remote_architecture(name: str, raw: Json, trusted: bool) -> str | None:
    """The model's own class, if nothing else can run it. Many models still ship code that transformers now has too."""
    classes, named = raw.get("auto_map"), raw.get("architectures")
    if not isinstance(classes, dict) or not (own := classes.get("AutoModelForCausalLM")):
        return None

    from transformers import CONFIG_MAPPING

    architecture = str(own).rpartition(".")[2]
    names = [architecture, *(named if isinstance(named, list) else [named])]
    if str(raw.get("model_type")) in CONFIG_MAPPING or any(str(each) in FAMILIES for each in names):
        return None
    if not trusted:
        raise ConfigError(f"{name} needs its own Python code ({own}). If you trust it, pass --trust-remote-code.")
    return architecture


def remote_config(name: str, revision: str | None, raw: Json) -> "PreTrainedConfig":
    from transformers import AutoConfig

    with in_plain_utf8(locate_code(name, revision, trusted=True), raw) as folder:
        return AutoConfig.from_pretrained(folder, trust_remote_code=True)
