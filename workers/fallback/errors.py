"""What the fallback makes of the things that go wrong in a model's code."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from vattn.kvmem.errors import OutOfMemoryError
from vattn.workers.spec.errors import ConfigError, one_line


class CannotSwapError(Exception):
    """The model cannot take our layers, so transformers must load it. The message completes "..., since"."""


@contextlib.contextmanager
def as_config_error(describe: Callable[[str], ConfigError]) -> Iterator[None]:
    """A model's code may raise anything. Only a lack of device memory is left for the worker to explain."""
    try:
        yield
    except (ConfigError, torch.OutOfMemoryError, OutOfMemoryError):
        raise
    except Exception as error:
        raise describe(one_line(error)) from error


def only_unquantized(architecture: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{architecture} runs only unquantised, since {cause}. Give an unquantised checkpoint, and leave out "
        "--quantization."
    )
