"""`vattn serve`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from vattn.cli.options import (
    Model,
    with_engine_flags,
    with_http_flags,
    with_limit_flags,
    with_sharing_flags,
    with_update_flags,
)
from vattn.runtime.api.common.listening import DEFAULT_GRPC_PORT, find_api_keys, read_tls
from vattn.runtime.api.updates.settings import check_machine, checked_updates
from vattn.runtime.config import HttpSettings, ServerLimits, UpdateSettings
from vattn.runtime.errors import ConfigError
from vattn.runtime.multimodel.settings import SharingSettings, entries_of, read_specs


@with_engine_flags
@with_limit_flags
@with_http_flags
@with_sharing_flags
@with_update_flags
def serve(
    model: Model,
    more_models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="More models, which take turns on the device.", show_default=False),
    ] = None,
    # `vllm_syntax.py` passes the `models` of a --config file here, as JSON.
    models: Annotated[str | None, typer.Option(hidden=True)] = None,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for HTTP; 0 takes a free one.")] = 8000,
    grpc_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"The port for gRPC. By default {DEFAULT_GRPC_PORT}, or else a free one."),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY...",
            help="Every call but a health check must have one of these. By default, $VATTN_API_KEY or $VLLM_API_KEY.",
        ),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME...", help="The names that clients use, if not MODEL. Several models get one each."),
    ] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="A PEM private key, for TLS on both ports.")] = None,
    ssl_certfile: Annotated[Path | None, typer.Option(help="The key's PEM certificate chain.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the settings, the memory plan and the detected formats, and exit.")
    ] = False,
    *,
    updates: UpdateSettings,
    sharing: SharingSettings,
    http: HttpSettings,
    limits: ServerLimits,
    settings: dict[str, Any],
) -> None:
    """Serve OpenAI's API over HTTP, and the gRPC service. It takes the command line of `vllm serve`."""
    if not host:  # This is most likely an unset shell variable, and a socket would take it for every interface.
        raise ConfigError("--host is empty. Give an address, or 0.0.0.0 for all.")
    if models and served_model_name:
        raise ConfigError("With models in a --config file, give served-model-name in each model's entry.")
    entries = json.loads(models) if models else entries_of([model, *(more_models or ())], served_model_name)
    specs, api_keys = read_specs(entries, settings), find_api_keys(api_key)
    config, names = specs[0]
    updates = checked_updates(updates, [each.config for each in specs])

    if dry_run:
        from vattn.cli.dry_run import report, report_of_several  # It loads torch and transformers.

        read_tls(ssl_keyfile, ssl_certfile)
        shown = {"host": host, "port": port, "grpc_port": grpc_port}
        shown |= {"served_model_name": names} if len(specs) == 1 else {}
        shown |= {"api_key": f"{len(api_keys)}, not shown" if api_keys else None}
        shown |= {"ssl_keyfile": ssl_keyfile, "ssl_certfile": ssl_certfile}
        shown |= vars(http) | vars(limits) | vars(updates)
        print(report(config, shown) if len(specs) == 1 else report_of_several(specs, sharing, shown))
        return

    # Ray forks its processes while gRPC is already serving. They exec at once, but gRPC would log each fork.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    check_machine(updates, config)

    # These load torch, FastAPI and gRPC.
    from vattn.runtime.api.server import Server
    from vattn.runtime.executors.settings import with_worker_process
    from vattn.runtime.frontend.processor import Frontend
    from vattn.runtime.multimodel.model_set import ModelSet

    server = Server(host, port, grpc_port, api_keys, ssl_keyfile, ssl_certfile, http, updates)
    if len(specs) == 1:
        return server.run(lambda: Frontend(with_worker_process(config)), names, limits)

    def load_all() -> ModelSet:
        from vattn.runtime.multimodel.loading import load_models  # It loads transformers' models, which takes seconds.

        return load_models(specs, sharing)

    server.run(load_all, [each.names for each in specs], limits)
