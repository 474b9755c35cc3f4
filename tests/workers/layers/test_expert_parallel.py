"""--enable-expert-parallel. Most tests load every rank in this process, and add up what their layers compute."""

import logging
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks.four_bit import save_four_bit
from tests.families import GEMMA4_MOE, save_family, save_mxfp4_gpt_oss
from tests.fp8_checkpoints import save_fp8
from tests.support import TINY, greedy, random_prompts, token_ids
from tests.workers.layers.test_four_bit import keep_packed
from tests.workers.layers.test_fp8_gpu import ON_GPU, SHAPE, answers, errors
from tests.workers.models.test_families_gpu import CALM, assert_within_bfloat16_error
from tests.workers.speculation.support import VOCAB, speculating, with_drafter
from vattn import LLM, ConfigError
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import check_settings_for_model
from vattn.runtime.executors.settings import worker_config
from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.execution.loader import load_model
from vattn.workers.shard import Shard

TWO_RANKS = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp", "enable_expert_parallel": True}


def last_layer(folder, shard, **settings):
    """The last mixture of experts, as that rank loads it."""
    config = EngineConfig(folder, **{"enable_expert_parallel": True} | settings)
    block = load_model(worker_config(config, config.read_model(), "cpu"), shard, None).blocks[-1]
    return getattr(block, "experts", None) or block.mlp


@pytest.fixture
def assert_ranks_add_up(monkeypatch, caplog):
    def check(folder, ranks, **settings):
        reduced = []
        monkeypatch.setattr(dist, "all_reduce", reduced.append)
        x = torch.randn(12, TINY["hidden_size"], generator=torch.Generator().manual_seed(0))
        want = last_layer(folder, Shard(), **settings).compute(x)
        parts = [last_layer(folder, Shard(rank, ranks), **settings).compute(x) for rank in range(ranks)]
        assert (sum(parts) - want).norm() < 1e-5 * want.norm()
        assert len(reduced) == ranks, "a layer needs one all-reduce, also with a shared expert"
        assert "does not use" not in caplog.text

    return check


@pytest.mark.parametrize(("experts", "ranks"), [(8, 4), (6, 4), (161, 8), (3, 8)])
def test_each_expert_has_one_rank_and_the_first_ranks_take_what_is_left_over(experts, ranks):
    parts = [Shard(rank, ranks).own_part(experts) for rank in range(ranks)]
    assert [expert for part in parts for expert in part] == list(range(experts))
    assert [len(part) for part in parts] == [experts // ranks + (rank < experts % ranks) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("family", "changes", "ranks"),
    [
        ("mixtral", {"num_local_experts": 3}, 4),  # so the last rank holds none
        ("qwen3_moe", {}, 4),
        ("qwen3_5_moe_text", {"num_experts": 7}, 2),
        ("deepseek_v3", {}, 8),  # The ranks cut through its groups of experts.
        ("glm4_moe", {"n_shared_experts": 2, "n_routed_experts": 15}, 2),
        ("gpt_oss", {}, 4),
        ("gpt_oss", {}, 8),
        ("gemma4_text", GEMMA4_MOE, 4),
    ],
)
def test_the_ranks_of_each_family_add_up_to_one_rank(tmp_path, assert_ranks_add_up, family, changes, ranks):
    assert_ranks_add_up(save_family(tmp_path, family, **changes), ranks)


def test_sliced_experts_and_a_shared_one_of_another_size_need_one_all_reduce_too(tmp_path, assert_ranks_add_up):
    assert_ranks_add_up(save_family(tmp_path, "glm4_moe", n_shared_experts=2), 2, enable_expert_parallel=False)


def test_experts_stay_in_fp8_where_slices_would_cut_their_blocks_too_finely(tmp_path, assert_ranks_add_up):
    folder, _ = save_fp8(save_family(tmp_path / "model", "qwen3_moe", moe_intermediate_size=160), "qwen")
    assert_ranks_add_up(folder, 4, quantization="fp8")
    down = last_layer(folder, Shard(3, 4), quantization="fp8")._experts.keywords["down"]
    assert (down.values.shape, down.values.dtype) == ((1, TINY["hidden_size"], 160), torch.float8_e4m3fn)


@pytest.mark.parametrize("form", ["gptq", "nvfp4", "gpt-oss"])
def test_experts_stay_in_4_bits(tmp_path, assert_ranks_add_up, monkeypatch, form):
    if form == "gpt-oss":
        folder, _ = save_mxfp4_gpt_oss(tmp_path)
    else:
        model = save_family(tmp_path / "model", "qwen3_moe", intermediate_size=192, moe_intermediate_size=64)
        save_four_bit(Path(model), form, folder := tmp_path / form, tmp_path / "twin")
    calls = keep_packed(monkeypatch)
    assert_ranks_add_up(str(folder), 4)
    assert calls == {"fused_moe"}


def test_a_rank_reads_only_its_own_experts_and_still_reports_what_none_uses(tmp_path, monkeypatch, caplog):
    stray = "model.layers.2.mlp.experts.6.up_proj.weight"
    folder, _ = save_fp8(save_family(tmp_path / "model", "qwen3_moe"), "channel", more={stray: torch.ones(1)})
    names, read = [], Checkpoint._entry_to_read
    monkeypatch.setattr(Checkpoint, "_entry_to_read", lambda self, name: names.append(name) or read(self, name))
    for rank, experts in (0, {"0", "1"}), (2, {"4"}):
        names.clear()
        last_layer(folder, Shard(rank, 4))
        assert {name.split(".")[5] for name in names if ".experts." in name} == experts
    assert f"does not use: {stray}. " in caplog.text


def test_a_model_without_experts_is_refused(tiny):
    with pytest.raises(ConfigError, match="Leave out --enable-expert-parallel"):
        LLM(tiny, device="cpu", enable_expert_parallel=True)


@pytest.mark.parametrize("replicas", [1, 2])
def test_replicas_warn_that_each_holds_all_the_experts(tmp_path, caplog, replicas):
    config = EngineConfig(save_family(tmp_path, "mixtral"), enable_expert_parallel=True, data_parallel_size=replicas)
    with caplog.at_level(logging.WARNING):
        check_settings_for_model(config, config.read_model())
    assert ("Each replica holds all the experts" in caplog.text) == (replicas > 1)


@pytest.mark.slow
def test_two_ranks_give_one_ranks_tokens_with_an_mtp_drafter_and_after_sleep(tmp_path):
    model, method, _ = with_drafter(tmp_path, "mtp-glm4_moe")
    prompts, outcomes = random_prompts([40, 9], vocab_size=VOCAB), []
    for settings in {}, TWO_RANKS:
        with speculating(model, method, **settings) as llm:
            llm.sleep()
            llm.wake_up()
            outcomes.append(token_ids(llm.generate(prompts, greedy(12))))
            assert llm.stats().draft_tokens
    assert outcomes[0] == outcomes[1]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "changes"), [("qwen3_5_moe_text", {"num_experts": 7}), ("gpt_oss", {})])
def test_two_ranks_on_one_gpu_run_their_experts_in_graphs(tmp_path, family, changes):
    folder = save_family(tmp_path, family, **CALM | changes)
    backend = "auto" if family == "gpt_oss" else "torch-flash"
    assert_within_bfloat16_error(folder, **TWO_RANKS, ranks_per_gpu=2, attention_backend=backend)


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_run_their_fp8_experts_in_graphs_as_well_as_one_rank_does(tmp_path):
    model = save_family(tmp_path / "model", "qwen3_moe", **SHAPE, num_experts=7, moe_intermediate_size=256)
    (folder, wide), found = save_fp8(model, "qwen"), []
    for settings in {}, TWO_RANKS | {"ranks_per_gpu": 2}:
        with LLM(folder, **ON_GPU | settings) as llm:
            found.append(errors(wide, answers(llm, random_prompts([300, 5, 77]))))
    print(f"errors at one rank and at two: {[each.tolist() for each in found]}")
    assert (found[1] <= 2 * found[0]).all()
