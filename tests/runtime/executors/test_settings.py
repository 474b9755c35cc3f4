import pytest
import torch

from vattn.runtime.config import EngineConfig
from vattn.runtime.executors import settings

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040)."


@pytest.mark.parametrize(
    ("device", "files", "visible", "warns"),
    [
        ("auto", ["nvidia3", "nvidiactl"], None, True),
        ("auto", ["nvidia0"], "0", True),
        ("auto", ["nvidia0"], "", False),
        ("auto", ["nvidiactl"], None, False),
        ("cpu", ["nvidia0"], None, False),
    ],
)
def test_auto_says_why_it_runs_on_the_cpu_beside_a_gpu(device, files, visible, warns, tmp_path, monkeypatch, caplog):
    def init():
        raise RuntimeError(TOO_OLD)

    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr(settings, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert settings.local_device(EngineConfig("model", device=device)) == "cpu"
    assert (TOO_OLD in caplog.text) == warns


@pytest.mark.parametrize(("shape", "tokens"), [("glm-4.7-flash", 16384), ("gpt-oss-20b", 8192), ("qwen3-0.6b", 8192)])
def test_only_a_narrow_mixture_of_experts_generates_in_larger_steps(shape, tokens):
    config = EngineConfig(f"benchmarks/{shape}")
    assert config.step_limits(True, config.read_model())[1] == tokens
