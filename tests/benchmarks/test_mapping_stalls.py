"""The mapping calls of agent conversations, at real models' sizes."""

import json

import pytest

from benchmarks import mapping_stalls


@pytest.mark.parametrize(
    ("model", "calls", "awaited_calls", "stalled_seconds", "pool_mib"),
    [
        ("gemma-4-26b-a4b", 11_500, 4800, 0.3, 15_500),
        ("gpt-oss-20b", 4500, 2800, 0.22, 3200),
        ("qwen3.5-27b", 6700, 3900, 0.15, 31_500),
        ("llama-3.1-8b", 3900, 1250, 0.07, 8900),
    ],
)
def test_agent_turns_take_few_calls_and_hit_every_earlier_token(
    capsys, model, calls, awaited_calls, stalled_seconds, pool_mib
):
    """The seconds are those of the modelled clock, and so the same in every run."""
    mapping_stalls.main(["--models", model, "--workloads", "agent"])
    figures = json.loads(capsys.readouterr().out)
    assert figures["cached_tokens"] == 728_168
    assert figures["calls"] <= calls
    assert figures["awaited_calls"] <= awaited_calls
    assert figures["stalled_seconds"] <= stalled_seconds
    assert figures["peak_pool_mib"] <= pool_mib
