"""Each family against transformers, in float32."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.families import FAMILIES, GEMMA, GEMMA4, GEMMA4_MOE, LATENT, LONGROPE, YARN, save_family, save_mxfp4_gpt_oss
from tests.support import (
    TINY,
    assert_greedy,
    greedy,
    random_prompts,
    reference,
    reference_logprobs,
    save_random,
    token_ids,
)
from tests.text_models import change_json
from tests.workers.layers.test_four_bit import keep_packed
from vattn import LLM, ConfigError
from vattn.cli.dry_run import report
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import check_settings_for_model
from vattn.runtime.executors.settings import worker_config
from vattn.workers.attention.sdpa import TorchSdpa
from vattn.workers.spec.model_config import read_model_config

SMALL = {"device": "cpu", "page_size": 4096, "max_num_batched_tokens": 64}


def assert_like_transformers(folder, model=None, **settings):
    """`model` is the folder that vattn loads, if that is another."""
    with LLM(model or folder, **SMALL | settings) as llm:
        results = llm.generate(random_prompts([150, 9], vocab_size=250), greedy(45, prompt_logprobs=0))
    for result in results:
        prompt = result.prompt_token_ids
        ours = [entry[token].logprob for token, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
        theirs = reference_logprobs(folder, prompt)[range(len(ours)), prompt[1:]]
        torch.testing.assert_close(torch.tensor(ours), theirs, atol=1e-3, rtol=0)
        assert_greedy(folder, result)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_computes_what_transformers_does(tmp_path, family, ranks):
    workers = {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp" if ranks > 1 else "uni"}
    assert_like_transformers(save_family(tmp_path, family), **workers)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"attention_bias": True, "rope_parameters": YARN | {"attention_factor": 0.8}}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("mistral", {"sliding_window": None, "rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("llama", {"sliding_window": 8}),
        ("glm4_moe", {"n_shared_experts": 2, "n_group": 1, "topk_group": 1, "use_qk_norm": False}),
        ("glm4_moe", {"norm_topk_prob": False, "first_k_dense_replace": 0}),
        ("gemma2", {"attn_logit_softcapping": None, "query_pre_attn_scalar": 32}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        ("gemma4_unified_text", {key: value for key, value in GEMMA4.items() if "per_layer" not in key}),
        ("glm4_moe_lite", LATENT | {"n_routed_experts": 6, "moe_intermediate_size": 48}),
    ],
)
def test_so_do_their_variants(tmp_path, family, changes):
    assert_like_transformers(save_family(tmp_path, family, **changes))


@pytest.mark.parametrize(
    ("model_type", "changes", "ranks"),
    [
        ("gpt2", {"num_key_value_heads": None, "scale_attn_by_inverse_layer_idx": True}, 1),
        ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.1}, 1),
        ("starcoder2", {"sliding_window": 30}, 2),
    ],
)
def test_other_decoders_run_on_transformers_code(tmp_path, model_type, changes, ranks):
    workers = {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp" if ranks > 1 else "uni"}
    assert_like_transformers(save_family(tmp_path, model_type, **changes), **workers)


def test_another_decoder_runs_with_dummy_weights_and_after_sleep(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "olmo2"}))
    with LLM(tmp_path, load_format="dummy", **SMALL) as llm:
        before = token_ids(llm.generate([5, 6, 7], greedy()))
        llm.sleep()
        llm.wake_up()
        assert token_ids(llm.generate([5, 6, 7], greedy())) == before


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("vaultgemma", {}, "attn_logit_softcapping"),
        ("lfm2", {"full_attn_idxs": [1]}, "layers of type conv"),
        ("olmo2", {"sliding_window": 8}, "a sliding window that"),
        ("gpt2", {}, "heads of other shapes"),
        ("bert", {"num_key_value_heads": None}, "logits that come out otherwise"),
    ],
)
def test_a_decoder_that_needs_more_than_plain_attention_is_refused(tmp_path, model_type, changes, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*vattn runs LlamaForCausalLM, MistralForCausalLM"):
        LLM(save_family(tmp_path, model_type, **changes), device="cpu")


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("deepseek_v2", "latent attention"),
        ("mamba2", "the architecture mamba2"),
        ("granite_swa", "attention with sinks"),
    ],
)
def test_a_large_model_is_refused_before_any_weights_are_made(tmp_path, model_type, cause, monkeypatch):
    for way in "Swap", "load_whole":
        monkeypatch.setattr(f"vattn.workers.fallback.model.{way}", lambda *_: pytest.fail("weights were made"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ConfigError, match=cause):
        LLM(tmp_path, device="cpu", load_format="dummy", max_model_len=64)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "unknown"}, "transformers could not load .*does not know the name 'unknown'"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "cannot interpret .*sliding_window"),
    ],
)
def test_an_error_in_another_decoders_code_or_config_becomes_a_message(tmp_path, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"model_type": "olmo2"} | changes))
    with pytest.raises(ConfigError, match=cause):
        LLM(tmp_path, device="cpu", load_format="dummy")


def test_layers_may_differ_only_in_what_the_models_own_code_reads(tmp_path):
    varying = TINY | {"per_layer_config": {"1": {"intermediate_size": 64}}}
    (tmp_path / "config.json").write_text(json.dumps(varying | {"model_type": "olmo2"}))
    assert read_model_config(str(tmp_path)).layers == 2
    (tmp_path / "config.json").write_text(json.dumps(varying | {"model_type": "llama"}))
    with pytest.raises(ConfigError, match="layers that differ in intermediate_size"):
        read_model_config(str(tmp_path))


def test_another_decoder_with_missing_weights_is_refused(tmp_path):
    save_family(tmp_path, "olmo2")
    change_json(tmp_path / "config.json", num_hidden_layers=3)
    with pytest.raises(ConfigError, match=r"lacks the weight model\.layers\.2"):
        LLM(tmp_path, device="cpu")


def test_gemma_with_a_vision_tower_runs_as_its_text_model(tmp_path):
    from transformers import Gemma3Config

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    folder = save_random(tmp_path, Gemma3Config(text_config=TINY | GEMMA, vision_config=vision))
    assert read_model_config(folder).max_positions == 512
    assert_like_transformers(folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_gemma_4_with_experts_and_a_vision_tower_runs_as_its_text_model(tmp_path, ranks, caplog):
    from transformers import Gemma4Config

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "position_embedding_size": 4}
    folder = save_random(tmp_path, Gemma4Config(text_config=TINY | GEMMA4 | GEMMA4_MOE, vision_config=vision))
    assert_like_transformers(folder, tensor_parallel_size=ranks, distributed_executor_backend=["uni", "mp"][ranks - 1])
    assert "does not use" not in caplog.text


def test_gemma_4_caches_nothing_for_its_last_layers_and_ignores_their_stored_k_and_v(tmp_path, caplog):
    path = f"{save_family(tmp_path, 'gemma4_text')}/model.safetensors"
    save_file(load_file(path) | {"model.layers.4.self_attn.v_proj.weight": torch.ones(1)}, path)
    with LLM(tmp_path, **SMALL) as llm:
        assert llm.stats().token_bytes == 2 * 2 * (32 + 16 + 32) * 4  # K and V, of two heads in three layers
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("layout", ["interleaved", "per-layer"])
def test_latent_attention_caches_one_vector_a_layer_and_shares_it(tmp_path, layout):
    folder, (prompt,) = save_family(tmp_path, "deepseek_v3"), random_prompts([100])
    with LLM(folder, **SMALL, kv_layout=layout) as llm:
        assert llm.stats().token_bytes == 3 * (64 + 16) * 4
        _, branch = (llm.generate([tokens], greedy())[0] for tokens in (prompt, [*prompt[:70], 1, 2]))
    assert branch.num_cached_tokens == 70
    assert_greedy(folder, branch)
    with pytest.raises(ConfigError, match="latent attention, which has no FP8 cache"):
        LLM(folder, **SMALL, kv_cache_dtype="fp8")


@pytest.mark.parametrize("packed", [False, True])
def test_gpt_oss_in_mxfp4_equals_its_widened_twin(tmp_path, packed, monkeypatch, caplog):
    kernels_called = keep_packed(monkeypatch) if packed else None
    model, twin = save_mxfp4_gpt_oss(tmp_path)
    assert_like_transformers(twin, model)
    assert kernels_called == ({"fused_moe"} if packed else None)
    assert "does not use" not in caplog.text


def test_sinks_reach_attention_through_an_fp8_cache(tmp_path):
    folder, (prompt,) = save_family(tmp_path, "gpt_oss", initializer_range=0.05), random_prompts([90])
    with LLM(folder, **SMALL, kv_cache_dtype="fp8") as llm:
        (result,) = llm.generate([prompt], greedy(1, prompt_logprobs=0))
    ours = [entry[token].logprob for token, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
    assert (torch.tensor(ours) - reference_logprobs(folder, prompt)[range(89), prompt[1:]]).abs().mean() < 0.03


class OnlyWindows(TorchSdpa):
    adjusts_scores = reads_latents = False


@pytest.mark.parametrize(
    ("family", "feature"), [("gemma2", "capped scores"), ("gpt_oss", "attention sinks"), ("deepseek_v3", "latent")]
)
def test_a_back_end_is_given_no_model_that_needs_what_it_lacks(tmp_path, family, feature):
    with pytest.raises(ConfigError, match=f"has no .*{feature}.*which this model needs; use torch-sdpa"):
        LLM(save_family(tmp_path, family), **SMALL, attention_backend=f"{__name__}:OnlyWindows")


@pytest.mark.parametrize("text_model", ["mistral", "ministral3"])
def test_mistral_3_runs_as_its_text_model(tmp_path, text_model, caplog):
    from transformers import Mistral3Config, Mistral3ForConditionalGeneration

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = copy.deepcopy(TINY | FAMILIES[text_model]) | {"model_type": text_model}
    whole = Mistral3ForConditionalGeneration(
        Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False)
    )
    alone = save_family(tmp_path / "text", text_model)
    whole.model.language_model, whole.lm_head = reference(alone).model, reference(alone).lm_head
    whole.save_pretrained(tmp_path / "whole")
    with LLM(tmp_path / "whole", **SMALL) as llm:
        assert_greedy(alone, llm.generate(random_prompts([150]), greedy())[0])
    assert "does not use" not in caplog.text
    change_json(tmp_path / "whole/config.json", text_config=TINY | {"model_type": "qwen2"})
    with pytest.raises(ConfigError, match="a text model of type qwen2"):
        LLM(tmp_path / "whole", **SMALL)


def test_longrope_takes_the_short_factors_if_the_limit_is_within_the_original_context(tmp_path):
    folder = save_family(tmp_path, "phi3", original_max_position_embeddings=200)
    assert read_model_config(folder).max_positions == 512
    assert_like_transformers(folder, max_model_len=200)


def test_phi_ignores_the_scales_of_an_fp8_cache_and_glm_its_draft_layer(tmp_path, caplog):
    def generate(folder, added):
        save_file(load_file(path := f"{folder}/model.safetensors") | added, path)
        with LLM(folder, kv_cache_dtype="fp8", **SMALL) as llm:
            return token_ids(llm.generate([5, 6, 7], greedy()))

    phi, glm = (save_family(tmp_path / family, family) for family in ("phi3", "glm4_moe"))
    assert generate(phi, {}) == generate(phi, {"model.layers.0.self_attn.v_scale": torch.tensor(8.0)})
    change_json(tmp_path / "glm4_moe/config.json", num_nextn_predict_layers=1)
    generate(glm, {"model.layers.3.enorm.weight": torch.ones(1), "model.layers.30.enorm.weight": torch.ones(1)})
    assert "does not use: model.layers.30.enorm.weight. " in caplog.text


def test_gemma_is_refused_in_float16(tmp_path):
    with pytest.raises(ConfigError, match="overflow float16; use --dtype bfloat16"):
        LLM(save_family(tmp_path, "gemma3_text"), device="cpu", dtype="float16")


def only_config(folder, family, **changes):
    (folder / "config.json").write_text(json.dumps(TINY | FAMILIES[family] | {"model_type": family} | changes))
    return str(folder)


@pytest.mark.parametrize(("family", "dtype"), [("gemma2", "bfloat16"), ("mistral", "float16")])
def test_a_checkpoint_in_float16_runs_in_it_unless_it_is_gemma(tmp_path, family, dtype):
    config = EngineConfig.of(only_config(tmp_path, family, dtype="float16"))
    assert worker_config(config, config.read_model(), "cuda").dtype == dtype


@pytest.mark.parametrize("limit", [None, 64])
def test_longrope_has_a_notice_unless_the_user_chose_the_limit(tmp_path, limit, caplog):
    config = EngineConfig.of(only_config(tmp_path, "phi3"), max_model_len=limit)
    check_settings_for_model(config, config.read_model())
    assert ("--max-model-len 4 selects" in caplog.text) == (limit is None)


def test_a_dry_run_takes_a_family_under_a_model_type_of_its_own(tmp_path):
    def weights(**changes):
        text = report(EngineConfig.of(only_config(tmp_path, "deepseek_v3", **changes), load_format="dummy"), {})
        return next(line for line in text.splitlines() if "parameters in" in line)

    own_code = {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling.DeepseekV3ForCausalLM"}
    assert weights(model_type="kimi_k2", architectures=["DeepseekV3ForCausalLM"], auto_map=own_code) == weights()


def test_yarn_stretches_the_original_context(tmp_path):
    assert read_model_config(save_family(tmp_path, "qwen2", max_position_embeddings=64)).max_positions == 256


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window of 0"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layers of type linear_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"hidden_activation": "silu"}, "only 'gelu_pytorch_tanh'"),
        ("gemma3_text", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar of 0"),
        ("mixtral", {"num_experts_per_tok": 5}, "from 1 to its 4 experts"),
        ("qwen3_moe", {"moe_intermediate_size": 0}, "moe_intermediate_size"),
        ("gemma2", {"attn_logit_softcapping": -1.0}, "attn_logit_softcapping of -1"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "num_kv_shared_layers of 4"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma4_text", {"vocab_size_per_layer_input": 8}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 64}}}, "layers that differ in head_dim"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha of 1.0"),
        ("deepseek_v3", {"qk_rope_head_dim": 24}, "qk_rope_head_dim of 24"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("glm4_moe", {"n_shared_experts": -1}, "shared experts of a negative number"),
        ("glm4_moe", {"n_group": 5}, "n_group of 5, which must divide its 12 experts"),
        ("glm4_moe", {"n_group": 6, "topk_group": 1}, "topk_group of 1, which must be from 2 to its 6"),
        ("glm4_moe", {"routed_scaling_factor": 0.0}, "routed_scaling_factor of 0"),
        ("phi3", {"rope_parameters": LONGROPE | {"long_factor": [0.0] * 6}}, "long_factor .* 6 positive"),
    ],
)
def test_what_a_family_cannot_do_is_refused(tmp_path, family, changes, cause):
    save_family(tmp_path, family)
    change_json(tmp_path / "config.json", **changes)
    with pytest.raises(ConfigError, match=cause):
        LLM(tmp_path, device="cpu")
