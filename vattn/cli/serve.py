"""`vattn serve`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from vattn.cli.options import Model, with_engine_flags, with_http_flags, with_limit_flags
from vattn.runtime.api.common.listening import DEFAULT_GRPC_PORT, find_api_keys, read_tls
from vattn.runtime.config import EngineConfig, HttpSettings, ServerLimits
from vattn.runtime.errors import ConfigError


@with_engine_flags
@with_limit_flags
@with_http_flags
def serve(
    model: Model,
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
        list[str] | None, typer.Option(metavar="NAME...", help="The names that clients use, if not MODEL.")
    ] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="A PEM private key, for TLS on both ports.")] = None,
    ssl_certfile: Annotated[Path | None, typer.Option(help="The key's PEM certificate chain.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the settings, the memory plan and the detected formats, and exit.")
    ] = False,
    *,
    http: HttpSettings,
    limits: ServerLimits,
    settings: dict[str, Any],
) -> None:
    """Serve OpenAI's API over HTTP, and the gRPC service. It takes the command line of `vllm serve`."""
    if not host:  # This is most likely an unset shell variable, and a socket would take it for every interface.
        raise ConfigError("--host is empty. Give an address, or 0.0.0.0 for all.")
    config, api_keys, names = EngineConfig.of(model, **settings), find_api_keys(api_key), served_model_name or [model]

    if dry_run:
        from vattn.cli.dry_run import report  # It loads torch and transformers.

        read_tls(ssl_keyfile, ssl_certfile)
        shown = {"host": host, "port": port, "grpc_port": grpc_port, "served_model_name": names}
        shown |= {"api_key": f"{len(api_keys)}, not shown" if api_keys else None}
        shown |= {"ssl_keyfile": ssl_keyfile, "ssl_certfile": ssl_certfile}
        print(report(config, shown | vars(http) | vars(limits)))
        return

    # Ray forks its processes while gRPC is already serving. They exec at once, but gRPC would log each fork.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    # These load torch, FastAPI and gRPC.
    from vattn.runtime.api.server import Server
    from vattn.runtime.executors.settings import with_worker_process
    from vattn.runtime.frontend.processor import Frontend

    server = Server(host, port, grpc_port, api_keys, ssl_keyfile, ssl_certfile, http)
    server.run(lambda: Frontend(with_worker_process(config)), names, limits)
