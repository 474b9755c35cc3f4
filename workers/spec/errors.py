"""The base class of vattn's errors, and the errors that both the driver and the workers raise."""


class VattnError(Exception):
    """Its message is written for the user."""


class ConfigError(VattnError, ValueError):
    """The model or a setting cannot work, so the engine did not start."""


class KernelBuildError(ConfigError):
    """A CUDA kernel for Hopper could not be compiled or loaded. Workers without those kernels may still start."""


def one_line(error: BaseException) -> str:
    """A library's error, in a form to quote in a message."""
    if isinstance(error, KeyError):  # its text is only the key
        return f"it does not know the name {error}"
    return " ".join(str(error).split()) or type(error).__name__
