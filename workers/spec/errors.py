"""The root of vattn's errors, and the one that workers raise too."""


class VattnError(Exception):
    """Its message is written for the user."""


class ConfigError(VattnError, ValueError):
    """The model or a setting cannot work, so the engine did not start."""
