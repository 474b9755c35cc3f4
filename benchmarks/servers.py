"""Starts a real server for a benchmark on this machine, as `vattn serve` or under Ray Serve, and ends it afterwards."""

import contextlib
import ctypes
import os
import random
import secrets
import signal
import socket
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import fields
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
import yaml

from vattn.runtime.config import EngineConfig

HOST, NAME = "127.0.0.1", "benchmark"
PR_SET_PDEATHSIG = 1
Server = tuple[psutil.Process, dict[str, int]]  # its first process, and its ports for "http" and "grpc"


def write_tokenizer(folder: str, vocab_size: int) -> str:
    """A byte-level BPE of made-up words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    rng, merges, stems = random.Random(0), [], ["Ġ", *string.ascii_lowercase]
    vocab = {byte: token for token, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    while len(vocab) < vocab_size:
        stem, letter = rng.choice(stems), rng.choice(string.ascii_lowercase)
        if stem + letter not in vocab:
            vocab[stem + letter] = len(vocab)
            merges.append((stem, letter))
            stems += [stem + letter] * (len(stem) < 7)
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def authorization() -> tuple[str, str]:
    return "authorization", f"Bearer {os.environ['VATTN_API_KEY']}"


def changed(settings: dict[str, Any]) -> dict[str, Any]:
    """The engine's settings that differ from their defaults."""
    defaults = {each.name: each.default for each in fields(EngineConfig)}
    return {name: value for name, value in settings.items() if value != defaults[name]}


def flags_of(settings: dict[str, Any]) -> Iterator[str]:
    for key, value in changed(settings).items():
        name = key.replace("_", "-")
        yield f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"


@contextlib.contextmanager
def serving(model: str, settings: dict[str, Any], *more: str) -> Iterator[Server]:
    ports = _free_ports()
    flags = [f"--port={ports['http']}", f"--grpc-port={ports['grpc']}", f"--served-model-name={NAME}", *more]
    command = [sys.executable, "-m", "vattn", "serve", model, *flags, *flags_of(settings)]
    with _running(command, ports["http"], stop_seconds=15, stdout=sys.stderr) as server:
        yield server, ports


@contextlib.contextmanager
def ray_serve(model: str, settings: dict[str, Any]) -> Iterator[Server]:
    """One replica on a new local cluster. Serve's gRPC proxy listens on every interface, so set VATTN_API_KEY."""
    ports, arguments = _free_ports(), {"model": model, "served_model_name": NAME, **changed(settings)}
    config = {
        "http_options": {"host": HOST, "port": ports["http"]},
        "grpc_options": {"port": ports["grpc"], "grpc_servicer_functions": ["vattn.deploy.serve.add_grpc_services"]},
        "logging_config": {"enable_access_log": False},
        "applications": [{"import_path": "vattn.deploy.serve:build", "args": arguments}],
    }
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "serve.yaml")).write_text(yaml.safe_dump(config))
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        env |= {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_USAGE_STATS_ENABLED": "0"}
        serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
        command = [*serve, "run", "--address", "local", str(path)]
        with _running(command, ports["http"], stop_seconds=0, stdout=sys.stderr, env=env) as server:
            yield server, ports


def _free_ports() -> dict[str, int]:
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        return {"http": first.getsockname()[1], "grpc": second.getsockname()[1]}


@contextlib.contextmanager
def _running(command: list[str], port: int, stop_seconds: float, **options: Any) -> Iterator[psutil.Process]:
    """The server gets SIGTERM at the end, also if this process is killed. After `stop_seconds` its family is killed."""
    prctl = ctypes.CDLL(None).prctl
    server = psutil.Popen(command, preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM), **options)
    try:
        while not _is_healthy(port):
            if server.poll() is not None:
                sys.exit("The server did not start.")
            time.sleep(0.1)
        yield server
    finally:
        if server.poll() is None:
            family = [server, *server.children(recursive=True)]
            server.terminate()
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                server.wait(stop_seconds)
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _is_healthy(port: int) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(HTTPConnection(HOST, port, 5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
