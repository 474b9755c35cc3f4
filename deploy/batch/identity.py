"""Records in OUTPUT.job which input, model and settings an output belongs to, so that only the same job resumes it.

The file is a stored format: docs/batch.md defines it, and every later release must read it.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError
from vattn.runtime.lora.peft_files import CONFIG, TENSORS
from vattn.workers.spec.files import locate, read_text

FORMAT, VERSION = "vattn-batch", 1
SETTINGS = (  # the engine settings that change the answers
    *("tokenizer", "skip_tokenizer_init", "chat_template", "load_format"),
    *("dtype", "quantization", "kv_cache_dtype", "seed"),
    *("default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
    *("hf_overrides", "generation_config", "override_generation_config"),
    *("runner", "convert", "pooler_config", "mm_processor_kwargs", "logprobs_mode"),
)
IMPLIED_SETTINGS = {  # what a job ran with if its file, from an earlier release, does not list the setting
    "quantization": None,
    "kv_cache_dtype": "auto",
    "default_chat_template_kwargs": None,
    "tool_call_parser": None,
    "reasoning_parser": None,
    "hf_overrides": None,
    "generation_config": None,
    "override_generation_config": None,
    "runner": "auto",
    "convert": "auto",
    "pooler_config": None,
    "mm_processor_kwargs": None,
    "logprobs_mode": "raw_logprobs",
    "lora_modules": None,
}
SAMPLES, SAMPLE_BYTES = 256, 4096


class Identity(NamedTuple):
    input: str  # `input` and `model` are used only in messages, so that the files may move
    input_sha256: str
    model: str
    model_fingerprint: str
    settings: dict[str, Any]

    def difference(self, now: "Identity") -> str | None:
        """Name the first thing that this job has and `now` does not, or return None if they are the same job."""
        if now.input_sha256 != self.input_sha256:
            return f"another input ({self.input}{', before it was changed' if now.input == self.input else ''})"
        if now.model_fingerprint != self.model_fingerprint:
            return f"another model ({self.model}, at {self.model_fingerprint})"
        for name, value in (IMPLIED_SETTINGS | self.settings).items():
            if (IMPLIED_SETTINGS | now.settings).get(name) != value:
                return f"another --{name.replace('_', '-')} ({json.dumps(value)[:80]})"
        return None


def identify(path: Path, sha256: str, config: EngineConfig) -> Identity:
    settings = {name: getattr(config, name) for name in SETTINGS}
    if config.chat_template and os.path.isfile(template := os.path.expanduser(config.chat_template)):
        settings["chat_template"] = read_text(Path(template))
    settings["lora_modules"] = {name: _adapter_sha256(folder) for name, folder in config.adapter_paths.items()} or None
    return Identity(os.path.abspath(path), sha256, config.model, _fingerprint(config), settings)


def _adapter_sha256(path: str) -> str:
    folder, digests = locate(path, None, [CONFIG, TENSORS]), []
    for name in CONFIG, TENSORS:
        try:
            with (folder / name).open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise ConfigError(f"Cannot read {folder / name}, of --lora-modules: {error.strerror}.") from error
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _fingerprint(config: EngineConfig) -> str:
    folder = locate(config.model, config.revision, ["config.json"])
    if folder != Path(config.model).expanduser():
        return f"commit:{folder.name}"
    digest = hashlib.sha256()  # only samples are hashed, since reading all the weights would take minutes
    try:
        for path in [folder / "config.json", *sorted(folder.glob("*.safetensors"))]:
            with path.open("rb") as file:
                size = path.stat().st_size
                for offset in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
                    digest.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    return f"sampled:{digest.hexdigest()}"


def load_state(path: Path) -> tuple[str, Identity] | None:
    """Return the job's id and identity, or None if the file is missing or empty, as after a kill at the very start."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        state = json.loads(read_text(path))
        if state["format"] != FORMAT:
            raise ValueError
        version = state["version"]
        if version == VERSION:
            identity = Identity(*(state[name] for name in Identity._fields))
            return str(state["job_id"]), identity._replace(settings=dict(identity.settings))
    except (ValueError, KeyError, TypeError):
        raise ConfigError(
            f"{path} is in the way: it is not a batch job's state. Choose another --output-file."
        ) from None
    raise ConfigError(f"{path} has format version {version!r}, and this vattn reads {VERSION}. Upgrade vattn.")


def save_state(path: Path, job_id: str, identity: Identity) -> None:
    """Write the file and sync it, so that it is on the disk before the first row is."""
    state = {"format": FORMAT, "version": VERSION, "job_id": job_id, **identity._asdict()}
    try:
        with path.open("w") as file:
            file.write(json.dumps(state, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        path.unlink(missing_ok=True)
        raise
