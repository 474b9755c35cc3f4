"""Which models may run in CUDA graphs. The decision needs no GPU."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.support import TINY
from tests.workers.fallback.support import load, on_each_rank
from vattn.workers.execution.loader import can_capture
from vattn.workers.fallback.capture import capture_problem


def problem_of(code, device="cpu"):
    """`code` takes a module with a buffer, `table`, and the positions."""
    module = nn.Module()
    module.table = nn.Buffer(torch.ones(8, device=device))
    module.plain = torch.ones(8, device=device)
    with torch.inference_mode():
        return capture_problem(module, lambda _, positions: code(module, positions.long()), torch.device(device))


def test_code_that_only_launches_kernels_can_be_captured():
    assert problem_of(lambda m, x: torch.where(x > 0, m.table[x].cos(), 0).softmax(-1).topk(1).values.add_(1)) is None


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (lambda m, x: x.max().item(), "reads a tensor's values"),
        (lambda m, x: x.max() > 3 and x, "reads a tensor's values"),
        (lambda m, x: x.tolist(), "reads a tensor's values"),
        (lambda m, x: len(x) == 1 and x.cpu(), "reads a tensor's values"),
        (lambda m, x: x[x > 0], "selects by a mask"),
        (lambda m, x: torch.where(x > 0), "calls aten.nonzero"),
        (lambda m, x: x.bincount(), "calls aten.bincount"),
        (lambda m, x: x * torch.tensor([2], device=x.device), "comes from the host"),
        (lambda m, x: m.table[[0, 1]], "comes from the host"),
        (lambda m, x: m.plain[x], "comes from the host"),
        (lambda m, x: vars(m).setdefault("cached", m.table * 2)[x], "from an earlier step"),
        (lambda m, x: m.table[:2].add_(1), "changes one of its weights or buffers"),
    ],
)
def test_code_that_a_replay_would_not_repeat_is_found(code, cause):
    assert cause in problem_of(code)


def test_a_tensor_that_is_made_on_the_host_is_found_on_another_device():
    assert problem_of(lambda m, x: x + torch.arange(len(x), device=x.device), "meta") is None
    assert problem_of(lambda m, x: x + torch.arange(len(x)).to(x.device), "meta") == "computes on the host"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2, "eos_token_id": 2}, None),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "reads a tensor's values"),
    ],
)
def test_a_model_gets_graphs_unless_its_own_code_is_unsafe(tmp_path, changes, cause, caplog):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "granite"} | changes))
    models = load(tmp_path, ranks=2, load_format="dummy")
    assert not models[0].swap_problem
    config = SimpleNamespace(model=models[0]._config)
    assert on_each_rank(models, lambda model: can_capture(config, model._shard, model)) == [not cause] * 2
    assert caplog.text.count(f"runs without CUDA graphs, since its code {cause}") == bool(cause)
