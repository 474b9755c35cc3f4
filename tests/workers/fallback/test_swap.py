"""Our layers inside transformers' models, against those models as transformers loads them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import Olmo2Config
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.olmo2 import modeling_olmo2

from benchmarks.four_bit import save_four_bit
from benchmarks.small_models import save_small_model
from tests.families import save_family
from tests.fp8_checkpoints import save_fp8
from tests.workers.fallback.support import distance, load, our_layers
from tests.workers.layers.test_four_bit import change_tensors, keep_packed
from vattn import ConfigError
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.fallback.layers import OurLayer
from vattn.workers.fallback.matching import as_rms_norm

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128, "eos_token_id": 2}
CALM = {"initializer_range": 0.05}


def small(folder, model_type):
    save_small_model(model_type, folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("olmo2", {"Gathered": 9, "ColumnLinear": 6, "RowLinear": 6, "Norm": 13, "Head": 1}),  # a norm over all heads
        ("gpt_neox", {"Gathered": 0, "RowLinear": 6, "Norm": 0, "Head": 1}),  # biases, and a head that is renamed
        ("gemma", {"Gathered": 0, "Norm": 7, "Head": 0}),  # norms with an offset, and a scaled embedding
        ("apertus", {"RowLinear": 6}),  # stored buffers of no dimensions
        ("phimoe", {"Experts": 3}),  # renamed, with a tensor for each expert
        ("aria_text", {"Experts": 3}),  # stacked and transposed
        ("minimax_m3_vl_text", {"Experts": 0, "RowLinear": 3}),  # experts with a clamp that our kernels lack
        ("opt", {"ColumnLinear": 18, "RowLinear": 0}),  # no plan
    ],
)
def test_two_ranks_with_our_layers_compute_what_transformers_does(tmp_path, model_type, expected, caplog):
    models = load(small(tmp_path, model_type), ranks=2)
    assert {kind: our_layers(models[0])[kind] for kind in expected} == expected
    assert distance(models, tmp_path) < 1e-3
    assert "does not use" not in caplog.text


def test_each_rank_declares_its_share_of_the_weights_and_all_of_a_kv_head(tmp_path, monkeypatch):
    folder, declared, declare = save_family(tmp_path, "granite"), {}, Weights.declare

    def note(self, parameter, fill):
        declared.update({source.name: source.local_shape for source in parameter.sources})
        declare(self, parameter, fill)

    monkeypatch.setattr(Weights, "declare", note)
    models = load(folder, ranks=4)
    assert declared.keys() == load_file(tmp_path / "model.safetensors").keys()
    shapes = {"self_attn.q_proj": (32, 128), "self_attn.k_proj": (32, 128), "mlp.down_proj": (128, 50)}
    assert {name: declared[f"model.layers.1.{name}.weight"] for name in shapes} == shapes
    assert declared["lm_head.weight"] == (64, 128)
    assert not our_layers(models[0])["Gathered"]
    assert distance(models, folder) < 1e-3


@pytest.mark.parametrize("mistake", ["shapes", "values"])
def test_layers_go_on_gathering_where_the_plan_is_wrong(tmp_path, mistake, monkeypatch):
    if mistake == "shapes":
        plan = Olmo2Config.base_model_tp_plan | {f"layers.*.self_attn.{each}_proj": "colwise" for each in "qkv"}
        monkeypatch.setattr(Olmo2Config, "base_model_tp_plan", plan)
    else:
        monkeypatch.setattr(
            modeling_olmo2.Olmo2MLP, "forward", lambda m, x: m.down_proj(m.gate_proj(x).softmax(-1) * m.up_proj(x))
        )
    models = load(folder := save_family(tmp_path, "olmo2"), ranks=2)
    assert our_layers(models[0])["Gathered"] == {"shapes": 6, "values": 10}[mistake]
    assert distance(models, folder) < 1e-3


def test_a_layer_stays_if_other_code_reads_its_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(
        modeling_olmo2.Olmo2MLP, "forward", lambda m, x: m.down_proj(m.gate_proj(x).tanh() * (x @ m.up_proj.weight.T))
    )
    (model,) = load(folder := save_family(tmp_path, "olmo2"))
    mlp = model.module.model.layers[0].mlp
    assert [isinstance(each, OurLayer) for each in (mlp.gate_proj, mlp.up_proj)] == [True, False]
    assert distance([model], folder) < 1e-3


class EpsilonOutsideTheRoot(nn.RMSNorm):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight


def test_a_norm_is_replaced_for_what_it_computes_and_not_for_its_name():
    assert as_rms_norm(nn.RMSNorm(16, 1e-5)) == (0, 1e-5)
    assert as_rms_norm(GemmaRMSNorm(16, 1e-6)) == (1, 1e-6)
    assert not any(map(as_rms_norm, [EpsilonOutsideTheRoot(16, 1e-6), CohereLayerNorm(16), nn.LayerNorm(16)]))


@pytest.mark.parametrize("form", ["awq", "gptq", "w4a16", "modelopt"])
def test_a_4_bit_checkpoint_stays_packed_and_equals_its_twin(tmp_path, form, monkeypatch, caplog):
    source, calls = save_family(tmp_path / "model", "olmoe", **EXPERTS, **CALM), keep_packed(monkeypatch)
    save_four_bit(Path(source), form, tmp_path / form, tmp_path / "twin")
    assert distance(load(tmp_path / form, ranks=2), tmp_path / "twin") < 1e-3
    assert calls == {"matmul", "fused_moe"}
    assert "does not use" not in caplog.text


def test_fp8_weights_are_read_or_made_as_they_load(tmp_path, caplog):
    source = save_family(tmp_path / "model", "olmoe", **EXPERTS | {"num_experts_per_tok": 4}, **CALM)
    stored, twin = save_fp8(source, "channel")
    assert distance(load(stored, ranks=2, quantization="fp8"), twin) < 1e-3
    assert "does not use" not in caplog.text
    assert 1e-3 < distance(load(source, quantization="fp8"), source) < 0.3


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("gpt2", "its linear layers, such as transformer.h.0.attn.c_attn, are Conv1D"),
        ("minimax_m3_vl_text", "vattn has no kernel for its experts, MiniMaxM3VLExperts"),
        ("hrm_text", "transformers rearranges its tensor .*gqkv_proj.weight"),
        ("dbrx", "its code does not run on shapes alone"),
    ],
)
def test_quantisation_is_refused_by_name_where_it_would_miss_most_weights(tmp_path, model_type, cause):
    with pytest.raises(ConfigError, match=rf"^\w+ runs only unquantised, since {cause}.*leave out --quantization"):
        load(small(tmp_path, model_type), quantization="fp8")


def test_transformers_loads_a_model_that_cannot_take_our_layers(tmp_path, caplog):
    change_tensors(small(tmp_path, "hrm_text"), {"score.weight": torch.ones(1)})
    models = load(tmp_path, ranks=2)
    assert not our_layers(models[0])
    assert distance(models, tmp_path) < 1e-3
    assert "Every rank holds all the weights" in caplog.text
    assert caplog.text.count("does not use") == caplog.text.count("does not use: score.weight. ") == 1


def test_gpt_2_loads_as_it_is_published(tmp_path, caplog):
    """Its names have no prefix, and it stores its causal masks."""
    tensors = load_file(small(tmp_path, "gpt2") / "model.safetensors")
    renamed = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    change_tensors(tmp_path, dict.fromkeys(tensors) | renamed | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    assert distance(load(tmp_path), tmp_path) < 1e-3
    assert "does not use" not in caplog.text


def test_a_missing_expert_is_refused(tmp_path):
    change_tensors(save_family(tmp_path, "olmoe", **EXPERTS), {"model.layers.1.mlp.experts.2.up_proj.weight": None})
    with pytest.raises(ConfigError, match=r"has 3 experts' tensors for model\.layers\.1\..*implies 4"):
        load(tmp_path)


def test_in_16_bits_a_router_stays_in_float32_where_transformers_keeps_it_so(tmp_path):
    (model,) = load(small(tmp_path, "dots1"), dtype="bfloat16")
    assert model.module.model.layers[-1].mlp.gate.e_score_correction_bias.dtype == torch.float32
    assert our_layers(model)["Experts"] == 3


def test_rounding_in_16_bits_does_not_get_a_mixture_of_experts_refused(tmp_path):
    (model,) = load(small(tmp_path, "phimoe"), dtype="bfloat16")
    assert our_layers(model)["Experts"] == 3
