"""Flags that several of the commands share."""

from typing import Annotated

import torch
import typer

from vattn.runtime.config import EngineConfig
from vattn.runtime.executors.settings import local_device
from vattn.workers.execution.worker import open_device

Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N; auto takes a GPU if there is one.")]


def open_named_device(device: str) -> torch.device:
    return open_device(local_device(EngineConfig("any model", device=device)))


def parse_size_setting(text: str, setting: str) -> int:
    """Parse a size as the engine parses that setting."""
    return getattr(EngineConfig.of("any model", **{setting: text}), setting)
