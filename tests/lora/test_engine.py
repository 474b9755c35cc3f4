"""An adapter gives the log-probabilities of the model that it is merged into."""

import random
import shutil

import pytest
import torch

from tests.families import save_family
from tests.lora.support import ENGINE, SCORED, assert_are_from, logprob_errors, save_adapter, save_adapters
from tests.runtime.engine.replicas import breakable, replicas
from tests.support import greedy, random_prompts, reference
from tests.workers.layers.test_four_bit import change_tensors, keep_packed, save
from vattn import LLM, ConfigError, InvalidRequestError, LoRARequest

VARIED = (
    {},
    {"rank": 20, "targets": ("q_proj", "v_proj", "qkv_proj", "in_proj_a", "in_proj_ba", "down_proj")},
    {"ranks": {"k_proj": 1, "up_proj": 9}, "alpha_pattern": {"o_proj": 20}, "use_rslora": True},
)
PROMPTS = random_prompts([40, 3, 57, 18])


def assert_share_steps(llm, requests, models):
    for params in SCORED, greedy(6, logprobs=0):
        llm.reset_prefix_cache()
        results = llm.generate(PROMPTS, params, lora_request=requests)
        assert_are_from(models, results)
    assert logprob_errors(models[0], results[1]).max() > 0.1, "the adapter changes too little to tell"


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "phi3", "gemma3_text", "gemma4_text", "qwen3_5_text", "qwen3_next", "deepseek_v3"]
)
def test_different_adapters_share_steps_and_equal_the_merged_models(family, tmp_path):
    model = save_family(tmp_path / "model", family, tie_word_embeddings=False)
    with LLM(model, **ENGINE, max_num_batched_tokens=48) as llm:
        assert_share_steps(llm, *save_adapters(tmp_path, model, *VARIED))


def test_two_ranks_split_an_adapter_as_they_do_the_weights(tmp_path):
    model = save_family(tmp_path / "model", "qwen3_5_text", intermediate_size=201)
    with LLM(model, **ENGINE, tensor_parallel_size=2, distributed_executor_backend="mp") as llm:
        assert_share_steps(llm, *save_adapters(tmp_path, model, *VARIED))


def test_an_adapter_works_over_packed_4_bit_weights(tmp_path, monkeypatch):
    packed, wide = save(tmp_path, "llama", "awq")
    keep_packed(monkeypatch)
    with LLM(packed, **ENGINE) as llm:
        assert_share_steps(llm, *save_adapters(tmp_path, wide, *VARIED))


def test_an_adapter_works_over_fp8_weights(tiny, tmp_path):
    request, merged = save_adapter(tmp_path / "adapter", reference(tiny))
    with LLM(tiny, **ENGINE, quantization="fp8") as llm:
        plain, adapted = llm.generate([PROMPTS[0]] * 2, SCORED, lora_request=[None, request])
    rounding = logprob_errors(reference(tiny), plain).mean()
    assert logprob_errors(merged, adapted).mean() < 2 * rounding < logprob_errors(reference(tiny), adapted).mean()


def test_an_adapter_is_scaled_with_the_weights_that_the_caches_scales_are_folded_into(tiny, tmp_path):
    request, merged = save_adapter(tmp_path / "adapter", reference(tiny))
    scales = {f"model.layers.{n}.self_attn.{each}_scale": torch.tensor([0.1]) for n in range(2) for each in "kv"}
    change_tensors(model := shutil.copytree(tiny, tmp_path / "model"), scales)
    with LLM(model, **ENGINE, kv_cache_dtype="fp8") as llm:
        plain, adapted = llm.generate([PROMPTS[0]] * 2, SCORED, lora_request=[None, request])
    assert logprob_errors(merged, adapted).mean() < 2 * logprob_errors(reference(tiny), plain).mean()


def test_the_prefix_cache_knows_an_adapter_by_its_content(tiny, tmp_path):
    (_, first, second), (base, *merged) = save_adapters(tmp_path, tiny, {}, {})
    params = greedy(4, logprobs=0)
    with LLM(tiny, **ENGINE) as llm:

        def cached_tokens(request, model):
            assert_are_from([model], results := llm.generate(PROMPTS[0], params, lora_request=request))
            return results[0].num_cached_tokens

        assert [cached_tokens(*each) for each in [(None, base), (first, merged[0]), (second, merged[1])]] == [0, 0, 0]
        assert cached_tokens(LoRARequest("another name", 9, first.lora_path), merged[0]) == 39
        _, retrained = save_adapter(first.lora_path, base, seed=5)
        assert cached_tokens(first, merged[0]) == 39
        assert cached_tokens(LoRARequest(first.lora_name, 1, first.lora_path, load_inplace=True), retrained) == 0


def test_an_adapter_takes_memory_for_its_own_layers_and_rank_and_gives_it_back(tiny, tmp_path):
    (_, small, large), models = save_adapters(tmp_path, tiny, {"targets": ("o_proj",)}, {"rank": 16})
    with LLM(tiny, **ENGINE) as llm:
        llm.generate(PROMPTS[0], SCORED, lora_request=small)
        assert (llm.stats().adapters, llm.stats().adapter_bytes) == (1, 2 * 4 * (128 + 128) * 4)
        llm.generate(PROMPTS[0], SCORED, lora_request=large)
        widths = (3 * 128 + 192) + (128 + 128) + (2 * 128 + 400) + (200 + 128)
        assert llm.stats().adapter_bytes == pytest.approx(8192 + 2 * 16 * widths * 4, abs=4096)
        for level in 1, 2:
            llm.sleep(level)
            assert llm.stats().pool_bytes == llm.stats().adapter_bytes == 0
            llm.wake_up()
            assert_are_from(models[2:], llm.generate(PROMPTS[0], SCORED, lora_request=large))


@pytest.mark.parametrize(
    ("seed", "limits"), [(0, {"max_loras": 1}), (1, {"max_loras": 2, "max_cpu_loras": 1}), (2, {})]
)
def test_more_adapters_than_slots_or_memory_take_turns(tiny, tmp_path, seed, limits):
    requests, models = save_adapters(tmp_path, tiny, {"rank": 2}, {"rank": 3}, {"rank": 5}, {"rank": 1}, {"rank": 6})
    rng = random.Random(seed)
    with LLM(tiny, **ENGINE | limits | {"kv_cache_memory": "160KiB", "max_num_batched_tokens": 32}) as llm:
        for _ in range(2):
            chosen = rng.choices(range(len(requests)), k=14)
            prompts = random_prompts([rng.randint(1, 60) for _ in chosen], rng.randrange(3))
            params = [greedy(rng.randint(1, 50), logprobs=0) for _ in chosen]
            results = llm.generate(prompts, params, lora_request=[requests[each] for each in chosen])
            assert_are_from([models[each] for each in chosen], results)
            assert llm.stats().pool_bytes <= 160 << 10


def test_a_request_that_cannot_fit_beside_its_adapter_is_refused_or_cut(tiny, tmp_path):
    request, _ = save_adapter(tmp_path / "adapter", reference(tiny), rank=6)  # 22 pages
    with LLM(tiny, **ENGINE | {"kv_cache_memory": "128KiB"}) as llm:
        with pytest.raises(InvalidRequestError, match="Beside its adapter, the KV cache has room for 80 tokens"):
            llm.generate(PROMPTS[0], greedy(41), lora_request=request)
        [result] = llm.generate(PROMPTS[0], greedy(None), lora_request=request)
        assert len(result.outputs[0].token_ids) == 40


def test_new_workers_get_the_adapters_again_without_their_files(tiny, tmp_path):
    requests, models = save_adapters(tmp_path, tiny, *VARIED)
    with breakable(tiny, enable_lora=True) as llm:
        llm.generate(PROMPTS, SCORED, lora_request=requests)
        for path in tmp_path.rglob("*.safetensors"):
            path.unlink()
        for replica in replicas(llm):
            replica._executor.lose(lambda replica=replica: replica.stats().running)
        assert_are_from(models * 2, llm.generate(PROMPTS * 2, SCORED, lora_request=requests * 2))
        assert llm.stats().restarts


def test_settings_that_cannot_work_are_refused(tiny, tmp_path):
    with pytest.raises(ConfigError, match="needs --enable-lora"):
        LLM(tiny, lora_modules="a=b")
    with pytest.raises(ConfigError, match="does not work with --speculative-config"):
        LLM(tiny, **ENGINE, speculative_config={"method": "ngram"})
    for modules in ["a"], ["a=b", "a=c"], ['{"name": "a"}'], 3:
        with pytest.raises(ConfigError, match="adapters with different names, each as NAME=PATH"):
            LLM(tiny, **ENGINE, lora_modules=modules)
    with pytest.raises(ConfigError, match=r"The adapter 'a' cannot be used\. There is no folder"):
        LLM(tiny, **ENGINE, lora_modules=[{"name": "a", "path": str(tmp_path / "absent")}])
    with LLM(tiny, device="cpu") as llm, pytest.raises(InvalidRequestError, match="with --enable-lora"):
        llm.generate(PROMPTS, lora_request=LoRARequest("a", 1, tmp_path))


def test_what_peft_saves_equals_what_peft_merges(tmp_path):
    peft = pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    model = save_family(tmp_path / "model", "qwen3_5_text")
    patterns = {"rank_pattern": {"layers.1.self_attn.k_proj": 2}, "alpha_pattern": {r"^model\.layers\.0\..*": 40}}
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, use_rslora=True, **patterns)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(tmp_path / "adapter")
    with LLM(model, **ENGINE) as llm:
        results = llm.generate(PROMPTS[0], SCORED, lora_request=LoRARequest("peft", 1, tmp_path / "adapter"))
    assert_are_from([adapted.merge_and_unload().eval()], results)
