"""`vattn serve`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from vattn.cli.options import Model, with_engine_flags, with_limit_flags
from vattn.runtime.api.common.listening import find_api_key
from vattn.runtime.config import EngineConfig, ServerLimits
from vattn.runtime.errors import ConfigError


@with_engine_flags
@with_limit_flags
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="For HTTP; 0 takes a free one.")] = 8000,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="For gRPC; 0 takes a free one.")] = 50051,
    api_key: Annotated[
        str | None,
        typer.Option(help="Asked of every call but health checks. By default, $VATTN_API_KEY or $VLLM_API_KEY."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The name that clients use, if not MODEL. May be given several times.")
    ] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="A PEM private key, for TLS on both ports.")] = None,
    ssl_certfile: Annotated[Path | None, typer.Option(help="The key's PEM certificate chain.")] = None,
    *,
    limits: ServerLimits,
    settings: dict[str, Any],
) -> None:
    """Serve OpenAI's API over HTTP, and the gRPC service."""
    if not host:  # most likely a shell variable that was not set, and a socket would take it for every interface
        raise ConfigError("--host is empty. Give an address, or 0.0.0.0 for all.")

    # Ray starts its processes while gRPC already serves. They exec at once, yet gRPC would log each fork.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    from vattn.runtime.api.server import Server
    from vattn.runtime.executors.settings import with_worker_process
    from vattn.runtime.frontend.processor import Frontend

    config = EngineConfig.of(model, **settings)
    server = Server(host, port, grpc_port, find_api_key(api_key), ssl_keyfile, ssl_certfile)
    server.run(lambda: Frontend(with_worker_process(config)), served_model_name or [model], limits)
