"""The connection to Ray, and a place in the cluster for a group of workers."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from vattn.runtime.errors import ConfigError

log = logging.getLogger(__name__)

ATTEMPT_SECONDS = 3.0  # for the placement that would be best, before a lesser one is tried
FIXED_WAIT_SECONDS = 15.0  # for GPUs that others hold
AUTOSCALING_WAIT_SECONDS = 900.0

_lock = threading.Lock()
_users = 0  # of a connection that this module made


@contextlib.contextmanager
def connect() -> Iterator[None]:
    """Join the cluster that this process runs in or that RAY_ADDRESS names; else run a local one while it is used."""
    global _users
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if not ray.is_initialized():
            _init()
        _users += ours
    try:
        yield
    finally:
        with _lock:
            _users -= ours
            if ours and not _users:
                ray.shutdown()


def _init() -> None:
    if address := os.environ.get("RAY_ADDRESS"):
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise ConfigError(f"Could not join the Ray cluster at RAY_ADDRESS={address}: {error}") from error
    else:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # Without "local", Ray joins whatever cluster last ran here. No tensor goes through its object store.
        ray.init("local", include_dashboard=False, object_store_memory=256 << 20, logging_level=logging.WARNING)


def most_gpus() -> float:
    """How many GPUs the cluster has, or may have if it autoscales."""
    present = float(ray.cluster_resources().get("GPU", 0))
    with contextlib.suppress(Exception):  # Ray has no public call for the autoscaler's limits
        from ray._private.state import state

        return max(present, (state.get_max_resources_from_cluster_config() or {}).get("GPU", 0))
    return present


@contextlib.contextmanager
def reserve(count: int, on_gpu: bool, timeout: float | None) -> Iterator[PlacementGroup]:
    """`count` bundles, on one node where they fit: a GPU each, or else a core each if so many are free."""
    resource = "GPU" if on_gpu else "CPU"
    present = ray.cluster_resources().get(resource, 0)
    if on_gpu and timeout is None and most_gpus() < count:
        raise ConfigError(
            f"The workers need {count} GPUs, but the Ray cluster has {present:g}. Lower --tensor-parallel-size, use "
            "--device cpu, or set --placement-timeout to wait for nodes to join."
        )
    if timeout is None:
        timeout = AUTOSCALING_WAIT_SECONDS if on_gpu and most_gpus() > present else FIXED_WAIT_SECONDS
    attempts: list[tuple[dict[str, Any], str, float]] = []
    free = ray.available_resources().get(resource, 0) >= count
    if free and any(node["Alive"] and node["Resources"].get(resource, 0) >= count for node in ray.nodes()):
        attempts.append(({resource: 1}, "STRICT_PACK", ATTEMPT_SECONDS))
    if free or on_gpu:
        attempts.append(({resource: 1}, "PACK", timeout if on_gpu else ATTEMPT_SECONDS))
    if not on_gpu:
        attempts.append(({"memory": 1}, "PACK", timeout))  # a bundle must ask for something
    if on_gpu and not free:
        log.warning("Waiting up to %g s for %d free GPUs; --placement-timeout changes that.", timeout, count)
    for bundle, strategy, seconds in attempts:
        group = placement_group([bundle] * count, strategy)
        try:
            if group.wait(seconds):
                yield group
                return
        finally:
            if ray.is_initialized():  # at the program's end Ray may have gone first, and a call would start another
                remove_placement_group(group)
    raise ConfigError(
        f"The workers need {count} {resource}s, but after {timeout:g} s the Ray cluster has "
        f"{ray.available_resources().get(resource, 0):g} free. --placement-timeout sets the wait."
    )
