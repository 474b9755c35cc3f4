"""Flags that several of the commands share."""

from typing import Annotated

import torch
import typer

from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import local_device
from vattn.workers.execution.worker import open_device

Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N; auto takes a GPU if there is one.")]


def opened(device: str) -> torch.device:
    return open_device(local_device(EngineConfig("any model", device=device)))


def size_of(text: str, setting: str) -> int:
    """As the engine reads that setting."""
    return getattr(EngineConfig.of("any model", **{setting: text}), setting)
