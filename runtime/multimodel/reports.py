"""Who holds what, for /status, /metrics and `vattn top`."""

from dataclasses import dataclass, field

from vattn.runtime.scheduling.stats import Histogram


@dataclass
class Switches:
    """One model's counts since the start."""

    wakes: int = 0
    failed_wakes: int = 0
    wake_seconds: float = 0.0
    wait_time: Histogram = field(default_factory=Histogram)  # One value for each call, from arrival to admission.


@dataclass
class ModelReport:
    name: str
    state: str  # One of the policy's states.
    devices: list[str]
    weight_bytes: int  # On each of those devices, when it is awake.
    device_bytes: int  # The same now: 0 while it sleeps.
    host_bytes: int
    running: int  # Calls, as is `waiting`.
    waiting: int
    switches: Switches
    error: str | None  # Why it has failed, or why its last wake did.
    engines: list[str] = field(default_factory=list)  # The labels of its engines, which the HTTP service gives them.


@dataclass
class SharingReport:
    max_awake_bytes: dict[str, int]  # By device. A device that is not listed has no limit.
    max_host_bytes: int
    models: list[ModelReport]
