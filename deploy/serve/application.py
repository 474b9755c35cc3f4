"""Builds the application from two deployments: `Gateway` (gateway.py), which calls `Engine` (replica.py).

Serve's proxy picks a replica before it reads the body, so it cannot route by the prompt. The gateway does that.
With prefill apart from decode, `Engine` calls a third deployment, `Prefill` (roles.py).
"""

from dataclasses import replace
from typing import Any

from ray import serve

from vattn.deploy.serve.router import RESERVED_CALLS, PrefixRouter
from vattn.deploy.serve.settings import Settings, check_model_for_prefill, read_settings
from vattn.deploy.serve.sigterm import SigtermHook

# In effect no limit: calls that wait for an engine must wait in the gateway, where the autoscaler counts them.
MAX_GATEWAY_REQUESTS = 100_000


def build(args: dict[str, Any]) -> serve.Application:
    """Return the Serve application for these arguments, which docs/ray-serve.md lists."""
    # These imports load torch. Serve's controller imports this package only for the router, and has no use for torch.
    from vattn.deploy.serve.gateway import Gateway
    from vattn.deploy.serve.replica import Replica
    from vattn.deploy.serve.roles import DecodeReplica, PrefillReplica

    settings = read_settings(args)
    # The deployments reserve no CPUs, so that a small cluster has all of its resources left for the workers.
    common: dict[str, Any] = {"ray_actor_options": {"num_cpus": 0}}
    common["graceful_shutdown_timeout_s"] = settings.limits.shutdown_timeout
    replicas: dict[str, Any] = common | {"request_router_config": {"request_router_class": PrefixRouter}}
    replicas["health_check_period_s"] = 1  # Serve replaces a replica at its third failed check
    num_prefill_replicas = settings.prefill.num_prefill_replicas
    engine = serve.deployment(
        DecodeReplica if num_prefill_replicas else Replica,
        name="Engine",
        max_ongoing_requests=_max_calls_per_replica(settings) + RESERVED_CALLS,
        **replicas | _scaling_options(settings) | _gpu_options(settings),
    )
    gateway: serve.Deployment = serve.deployment(
        serve.ingress()(Gateway), max_ongoing_requests=MAX_GATEWAY_REQUESTS, **common
    )
    arguments = settings.several or settings.engine, settings.model_names, settings.limits
    if not num_prefill_replicas:
        return gateway.bind(engine.bind(*arguments), settings, SigtermHook())
    check_model_for_prefill(settings)
    max_jobs = settings.max_num_seqs + settings.max_waiting_requests + RESERVED_CALLS
    prefill = serve.deployment(
        PrefillReplica, name="Prefill", num_replicas=num_prefill_replicas, max_ongoing_requests=max_jobs, **replicas
    ).bind(*arguments)
    return gateway.bind(engine.bind(replace(settings, api_keys=()), prefill), settings, SigtermHook(), prefill)


def _max_calls_per_replica(settings: Settings) -> int:
    """Calls wait in a replica, whose scheduler admits them fairly, unless a new replica might come and take them."""
    autoscales = settings.min_replicas < settings.max_replicas
    return settings.max_num_seqs + (0 if autoscales else settings.max_waiting_requests)


def _gpu_options(settings: Settings) -> dict[str, Any]:
    """One model's workers are actors that reserve their own GPUs. Several models' workers share their replica's."""
    return {"ray_actor_options": {"num_cpus": 0, "num_gpus": settings.several.num_gpus}} if settings.several else {}


def _scaling_options(settings: Settings) -> dict[str, Any]:
    if settings.min_replicas == settings.max_replicas:
        return {"num_replicas": settings.max_replicas}
    names = ("min_replicas", "max_replicas", "target_ongoing_requests")
    return {"autoscaling_config": {name: getattr(settings, name) for name in names}}
