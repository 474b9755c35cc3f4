"""The connection to Ray, and the placement group that reserves GPUs for the workers."""

import contextlib
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from vattn.kvmem.serial import SerialThread
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError
from vattn.runtime.executors.reaper import reaping
from vattn.runtime.executors.settings import advice_for_gpus

log = logging.getLogger(__name__)

ATTEMPT_SECONDS = 3.0  # how long to wait for the preferred placement before trying the next
FIXED_WAIT_SECONDS = 15.0  # how long to wait for GPUs that others hold, if the cluster cannot grow
AUTOSCALING_WAIT_SECONDS = 900.0
CONNECT_SECONDS = 10.0
CHECK_SECONDS = 0.5  # how often `check` is called while waiting for the placement group
MANAGED_LABEL = "ray.io/node-group"  # on the nodes that KubeRay and `ray up` start

# A local Ray is killed when the thread that started it ends, so this one, which never ends, starts it.
# Off the main thread, Ray also leaves the program's SIGTERM handler alone.
_thread = SerialThread("vattn-ray")
_users: set[object] = set()  # the current users of a connection that this module made
_after_shutdown = contextlib.ExitStack()


@contextlib.contextmanager
def connect() -> Iterator[None]:
    """Join the cluster that this process runs in or that RAY_ADDRESS names; else run a local one while it is used."""
    user = object()
    try:
        _thread.submit(_enter, user).result()
        yield
    finally:
        _thread.submit(_leave, user).result()


def _enter(user: object) -> None:
    if _users or not ray.is_initialized():
        _users.add(user)
    if not ray.is_initialized():
        logging.getLogger("ray._private.worker").addFilter(_is_worth_logging)
        _init()


def _leave(user: object) -> None:
    if _users == {user}:
        with _after_shutdown:
            ray.shutdown(wait_for_processes=True)
    _users.discard(user)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return "SIGTERM handler is not set" not in record.getMessage()


def _init() -> None:
    if address := os.environ.get("RAY_ADDRESS"):
        try:
            host, _, port = address.rpartition(":")
            if host and "://" not in address:  # Ray would try a dead address for minutes
                socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
            ray.init(address, logging_level=logging.WARNING)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise ConfigError(f"Could not join the Ray cluster at RAY_ADDRESS={address}: {error}") from error
    else:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        earlier = psutil.Process().children()
        # Without "local", Ray joins whatever cluster last ran here. No tensor goes through its object store.
        ray.init("local", include_dashboard=False, object_store_memory=256 << 20, logging_level=logging.WARNING)
        # If this process is killed, the raylet dies too, but its agents would spend a minute trying to report that.
        with contextlib.suppress(psutil.Error):
            raylets = [each for each in psutil.Process().children() if each not in earlier and each.name() == "raylet"]
            _after_shutdown.enter_context(reaping(agent.pid for raylet in raylets for agent in raylet.children()))


def max_gpus() -> float:
    """How many GPUs the cluster has, or may have if it autoscales. Ray's own autoscalers do not tell their limits."""
    present = float(ray.cluster_resources().get("GPU", 0))
    if (limit := _reported_limit()) is not None:
        return max(present, limit)
    managed = any(node["Alive"] and node["Labels"].get(MANAGED_LABEL) for node in ray.nodes())
    return math.inf if managed else present


def default_device() -> str:
    if ray.cluster_resources().get("GPU") or _reported_limit():
        return "cuda"
    if max_gpus():
        log.warning("The Ray cluster has no GPU now, so the workers run on CPUs. --device cuda waits for GPUs.")
    return "cpu"


def device_for_replicas(config: EngineConfig) -> str:
    """Resolve --device, and check that there are GPUs for all replicas. Each of them reserves only its own."""
    device = default_device() if config.device == "auto" else config.device
    needed, available = config.num_workers // config.ranks_per_gpu, max_gpus()
    if device != "cpu" and available < needed and config.placement_timeout is None:
        raise ConfigError(
            f"{config.data_parallel_size} engines need {needed} GPUs, but the Ray cluster has {available:g}. "
            f"{advice_for_gpus(config, int(available))}, or set --placement-timeout to wait for nodes to join."
        )
    return device


def _reported_limit() -> float | None:
    with contextlib.suppress(Exception):  # Ray has no public call for it
        from ray._private.state import state

        if limits := state.get_max_resources_from_cluster_config():
            return limits.get("GPU", 0)
    return None


@contextlib.contextmanager
def reserve(
    count: int, on_gpu: bool, timeout: float | None, check: Callable[[], None] = lambda: None, bundle_size: int = 1
) -> Iterator[PlacementGroup]:
    """Reserve `count` GPUs, or else cores if so many are free, on one node if they fit. A bundle never spans nodes."""
    resource = "GPU" if on_gpu else "CPU"
    present = ray.cluster_resources().get(resource, 0)
    if on_gpu and timeout is None and max_gpus() < count:
        raise ConfigError(
            f"The workers need {count} GPUs, but the Ray cluster has {present:g}. Lower --tensor-parallel-size, use "
            "--device cpu, or set --placement-timeout to wait for nodes to join."
        )
    largest = max((node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]), default=0)
    if on_gpu and timeout is None and largest < bundle_size and max_gpus() <= present:
        raise ConfigError(
            f"A pipeline stage needs {bundle_size} GPUs on one node, but the largest node has {largest:g}. Lower "
            "--tensor-parallel-size and raise --pipeline-parallel-size."
        )
    if timeout is None:
        timeout = AUTOSCALING_WAIT_SECONDS if on_gpu and max_gpus() > present else FIXED_WAIT_SECONDS
    attempts: list[tuple[dict[str, Any], str, float]] = []
    free = ray.available_resources().get(resource, 0) >= count
    if free and largest >= count:
        attempts.append(({resource: bundle_size}, "STRICT_PACK", ATTEMPT_SECONDS))
    if (free and largest >= bundle_size) or on_gpu:
        attempts.append(({resource: bundle_size}, "PACK", timeout if on_gpu else ATTEMPT_SECONDS))
    if not on_gpu:
        attempts.append(({"memory": 1}, "PACK", timeout))  # a bundle must ask for something
    if on_gpu and not free:
        log.warning("Waiting up to %g s for %d free GPUs; --placement-timeout changes that.", timeout, count)
    for bundle, strategy, seconds in attempts:
        bundles = [bundle] * (count // bundle_size)
        made = _thread.submit(placement_group, bundles, strategy)  # there, Ctrl-C cannot lose its handle
        try:
            group = made.result()
            ready, deadline = group.ready(), time.monotonic() + seconds
            while (left := deadline - time.monotonic()) > 0:
                if ray.wait([ready], timeout=min(left, CHECK_SECONDS))[0]:  # Ctrl-C does not interrupt group.wait
                    yield group
                    return
                check()
        finally:
            if ray.is_initialized():  # at the program's end Ray may have gone first, and a call would start another
                remove_placement_group(made.result())
    together = f" in groups of {bundle_size} on one node" if bundle_size > 1 else ""
    raise ConfigError(
        f"The workers need {count} {resource}s{together}, but after {timeout:g} s the Ray cluster has "
        f"{ray.available_resources().get(resource, 0):g} free. --placement-timeout sets the wait."
    )
