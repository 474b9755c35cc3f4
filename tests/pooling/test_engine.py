"""Small random encoders and decoders against transformers."""

import asyncio
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.families import save_family
from tests.pooling.models import (
    add_modules,
    assert_close,
    embeddings,
    reference_embeddings,
    reference_logits,
    save_model,
    scores,
    write_json,
)
from tests.runtime.executors.support import rank_process
from tests.support import random_prompts
from tests.text_models import change_json, save_sentencepiece_style
from vattn import LLM, AsyncLLM, InvalidRequestError, PoolingParams
from vattn.runtime.cache import recycling
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ContextLengthError, RequestFailedError
from vattn.runtime.executors.settings import worker_config

PROMPTS = random_prompts([1, 512, 40, 2, 300, 17, 1, 90])
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def words(count, seed=0):
    """A text of that many tokens, for the BERT tokenizer below."""
    return " ".join(random.Random(seed).choices(LETTERS, k=count))


def save_bert_tokenizer(folder, **settings):
    Path(folder, "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS]))
    write_json(Path(folder, "tokenizer_config.json"), {"tokenizer_class": "BertTokenizer", **settings})


def change_tensors(folder, change):
    path = Path(folder, "model.safetensors")
    save_file(change(load_file(path)), path)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return add_modules(save_model(tmp_path_factory.mktemp("bert"), "bert"), "MEAN", "Normalize")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """It has no head, and none is tied to its embedding."""
    folder = save_model(tmp_path_factory.mktemp("qwen"), "qwen3", head_dim=32, is_matryoshka=True)
    return add_modules(folder, "LAST", "Normalize")


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("cross"), "bert", "AutoModelForSequenceClassification")
    save_bert_tokenizer(folder, model_max_length=32)
    with LLM(folder, device="cpu") as llm:
        yield folder, llm


def test_an_encoder_packs_whole_prompts_with_no_padding_and_no_cache(bert, caplog):
    with LLM(bert, device="cpu") as llm:
        results, stats = llm.embed(PROMPTS), llm.stats()
    assert_close(embeddings(results), reference_embeddings(bert, PROMPTS, "MEAN"))
    assert [(each.prompt_token_ids, each.outputs.hidden_size) for each in results] == [(each, 128) for each in PROMPTS]
    assert (stats.steps, stats.step_tokens.total) == (2, sum(map(len, PROMPTS)))
    assert (stats.reserved_bytes, stats.peak_mapped_bytes, stats.pool_bytes) == (0, 0, 0)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("model_type", "auto", "pooling_type"),
    [("xlm-roberta", "AutoModel", "CLS"), ("roberta", "AutoModelForMaskedLM", "MEAN"), ("bert", "AutoModel", "LAST")],
)
def test_each_encoder_and_pooling_type_matches_transformers(tmp_path, model_type, auto, pooling_type, caplog):
    folder = add_modules(save_model(tmp_path, model_type, auto), pooling_type)
    with LLM(folder, device="cpu") as llm:
        assert llm.max_model_len == (512 if model_type == "bert" else 510)
        prompts = [[1, 7, 1, 1, 9], *(each[: llm.max_model_len] for each in PROMPTS)]  # 1 is RoBERTa's padding.
        results = llm.embed(prompts)
    assert not [record for record in caplog.records if record.name.startswith("vattn")]
    assert_close(embeddings(results), reference_embeddings(folder, prompts, pooling_type, normalize=False))


def test_the_original_berts_tensor_names_are_read(bert, tmp_path):
    def old(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    folder = shutil.copytree(bert, tmp_path / "old")
    change_tensors(folder, lambda tensors: {old(name): tensor for name, tensor in tensors.items()})
    with LLM(folder, device="cpu") as llm:
        assert_close(embeddings(llm.embed(PROMPTS[2:4])), reference_embeddings(bert, PROMPTS[2:4], "MEAN"))


@pytest.mark.parametrize("model", ["bert", "qwen"])
def test_calls_that_compete_for_few_sequences_each_get_their_own_results(model, request):
    folder, pooling_type = request.getfixturevalue(model), "MEAN"
    prompts = random_prompts(random.Random(0).choices(range(1, 65), k=40))
    calls = [prompts[:30], *([each] for each in prompts[30:])]
    settings = {"max_num_seqs": 3, "max_model_len": 64, "max_num_batched_tokens": 64 if model == "bert" else 24}
    with (
        LLM(folder, device="cpu", pooler_config={"pooling_type": pooling_type}, **settings) as llm,
        ThreadPoolExecutor(4) as threads,
    ):
        results = [result for call in threads.map(llm.embed, calls) for result in call]
        assert llm.embed(prompts[0])[0].num_cached_tokens == 0  # A mean needs every token.
    assert_close(embeddings(results), reference_embeddings(folder, prompts, pooling_type))


def test_a_decoder_is_prefilled_in_chunks_and_reuses_a_cached_prefix(qwen, caplog):
    with LLM(qwen, device="cpu", max_num_batched_tokens=100) as llm:
        assert_close(embeddings(llm.embed(PROMPTS)), reference_embeddings(qwen, PROMPTS, "LAST"))
        assert llm.stats().steps >= sum(map(len, PROMPTS)) / 100
        again = [PROMPTS[4], PROMPTS[1][:200] + PROMPTS[2], [*PROMPTS[7], 0, 5]]  # 0 is the placeholder token.
        results = llm.embed(again)
    assert [each.num_cached_tokens for each in results] == [299, 200, 90]
    assert_close(embeddings(results), reference_embeddings(qwen, again, "LAST"))
    assert not caplog.messages


def test_an_instruction_is_copied_into_slots_that_other_prompts_have_used(qwen, monkeypatch):
    monkeypatch.setattr(recycling, "RECENT_PROMPTS", 2)
    instruction, *texts = random_prompts([30, *random.Random(0).choices(range(17, 200), k=24)])
    prompts = [*texts[:12], *(instruction + each for each in texts[12:])]

    async def embed():
        async with AsyncLLM(qwen, device="cpu", max_num_seqs=3, page_size=4096) as llm:
            return [result for call in await asyncio.gather(*map(llm.embed, prompts)) for result in call]

    results = asyncio.run(embed())
    assert [each.prompt_token_ids for each in results] == prompts
    assert len({each.request_id for each in results}) == len(prompts)
    assert sum(each.num_cached_tokens >= 30 for each in results) >= 6
    assert_close(embeddings(results), reference_embeddings(qwen, prompts, "LAST"))


def test_cancelling_a_call_aborts_its_prompts(qwen):
    async def cancel():
        async with AsyncLLM(qwen, device="cpu") as llm:
            await llm.pause_generation(mode="keep")
            call = asyncio.create_task(llm.embed(PROMPTS))
            await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            await llm.resume_generation()
            await llm.embed(PROMPTS[2])
            return llm.stats()

    stats = asyncio.run(cancel())
    assert (stats.finished["abort"], stats.prompt_tokens) == (len(PROMPTS), len(PROMPTS[2]))


@pytest.mark.parametrize(("hidden_size", "tokens"), [(1024, 32768), (2048, 16384), (4096, 8192)])
def test_a_narrow_pooling_model_gets_larger_steps_on_a_gpu(qwen, hidden_size, tokens):
    def budget(device, **settings):
        config = EngineConfig(qwen, hf_overrides={"hidden_size": hidden_size}, **settings)
        return worker_config(config, config.read_model(), device).max_num_batched_tokens

    assert (budget("cuda"), budget("cpu"), budget("cuda", max_num_batched_tokens=100)) == (tokens, 512, 100)
    assert budget("cuda", runner="generate") == 8192


def test_a_decoder_on_the_transformers_fallback_embeds_too(tmp_path):
    folder = add_modules(save_model(tmp_path, "gpt2", num_key_value_heads=8, eos_token_id=0), "MEAN", "Normalize")
    with LLM(folder, device="cpu", max_num_batched_tokens=100) as llm:
        assert_close(embeddings(llm.embed(PROMPTS[2:])), reference_embeddings(folder, PROMPTS[2:], "MEAN"))


def test_dimensions_are_cut_before_the_embedding_is_normalised(qwen):
    whole = reference_embeddings(qwen, PROMPTS[2:4], "LAST", normalize=False)

    async def embed():
        async with AsyncLLM(qwen, device="cpu") as llm:
            with pytest.raises(InvalidRequestError, match=r"dimensions is 129, but .* have 128"):
                await llm.embed([1], pooling_params=PoolingParams(dimensions=129))
            params = PoolingParams(dimensions=20), PoolingParams(dimensions=20, use_activation=False)
            return [embeddings(await llm.embed(PROMPTS[2:4], pooling_params=each)) for each in params]

    normalised, raw = asyncio.run(embed())
    assert_close(raw, whole[:, :20])
    assert_close(normalised, whole[:, :20] / np.linalg.norm(whole[:, :20], axis=1, keepdims=True))


def test_a_generating_model_embeds_only_if_it_is_converted(tiny, caplog):
    with LLM(tiny, device="cpu") as llm, pytest.raises(InvalidRequestError, match="--runner pooling"):
        llm.embed([1, 2])
    with LLM(tiny, device="cpu", convert="embed") as llm:
        expected = reference_embeddings(tiny, PROMPTS[2:5], "LAST")
        assert_close(embeddings(llm.embed(PROMPTS[2:5])), expected)
        assert_close(scores(llm.score(PROMPTS[2], PROMPTS[2:5])), expected @ expected[0])
        assert_close(scores(llm.score(PROMPTS[2:4], PROMPTS[3:5])), (expected[:2] * expected[1:]).sum(1))
        assert llm.embed([]) == []
        with pytest.raises(InvalidRequestError, match="--runner generate"):
            llm.generate([1, 2])
    assert not [record for record in caplog.records if record.name.startswith("vattn")]


@pytest.mark.parametrize(("model", "pooling_type"), [("bert", "MEAN"), ("qwen", "LAST")])
def test_two_ranks_give_the_same_embeddings(model, pooling_type, request):
    folder = request.getfixturevalue(model)
    with LLM(folder, device="cpu", tensor_parallel_size=2, distributed_executor_backend="mp") as llm:
        assert_close(embeddings(llm.embed(PROMPTS)), reference_embeddings(folder, PROMPTS, pooling_type))


def test_two_replicas_share_a_call(bert):
    with LLM(bert, device="cpu", data_parallel_size=2, distributed_executor_backend="mp") as llm:
        assert_close(embeddings(llm.embed(PROMPTS)), reference_embeddings(bert, PROMPTS, "MEAN"))
        assert all(replica.stats().prompt_tokens for replica in llm._frontend.engine.replicas)


def test_a_hybrid_decoder_embeds_in_chunks_and_from_a_snapshot(tmp_path):
    folder = add_modules(save_family(tmp_path, "qwen3_5_text"), "LAST", "Normalize")
    expected = reference_embeddings(folder, PROMPTS[2:], "LAST")
    with LLM(folder, device="cpu", max_num_batched_tokens=100) as llm:
        assert_close(embeddings(llm.embed(PROMPTS[2:])), expected)
        again = llm.embed(PROMPTS[4])
    assert again[0].num_cached_tokens == 299
    assert_close(embeddings(again), expected[2:3])


def test_an_encoder_goes_on_after_sleep_and_after_its_workers_death(bert):
    expected = reference_embeddings(bert, PROMPTS, "MEAN")
    with LLM(bert, device="cpu", distributed_executor_backend="mp") as llm:
        llm.reset_prefix_cache()
        llm.sleep()
        llm.wake_up()
        assert_close(embeddings(llm.embed(PROMPTS)), expected)
        rank_process(llm, 0).kill()
        assert_close(embeddings(llm.embed(PROMPTS)), expected)
        assert llm.stats().restarts == 1


def test_an_embedding_that_is_not_finite_fails_only_its_call(bert, tmp_path):
    def spoil(tensors):
        tensors["embeddings.word_embeddings.weight"][255] = np.nan
        return tensors

    change_tensors(folder := shutil.copytree(bert, tmp_path / "spoilt"), spoil)
    with LLM(folder, device="cpu") as llm:
        with pytest.raises(RequestFailedError, match="not finite"):
            llm.embed([[3, 4], [5, 255]])
        assert_close(embeddings(llm.embed([[3, 4], [5, 6]])), reference_embeddings(bert, [[3, 4], [5, 6]], "MEAN"))


def test_a_pair_is_tokenized_truncated_and_scored_as_in_transformers(cross_encoder):
    (folder, llm), rng = cross_encoder, random.Random(0)
    tokenizer = llm.get_tokenizer()
    for seed in range(60):
        query, document = words(rng.choice([1, 2, 7, 14, 15, 40]), seed), words(rng.choice([1, 7, 14, 15, 40]), ~seed)
        limit = rng.choice([-1, 5, 6, 17, 18, 32])
        (result,) = llm.score(query, document, truncate_prompt_tokens=limit)
        encoding = tokenizer(query, document, truncation=True, max_length=32 if limit == -1 else limit)
        assert result.prompt_token_ids == encoding["input_ids"], (query, document, limit)
        assert_close(result.outputs.score, 1 / (1 + np.exp(-reference_logits(folder, [encoding])[0])))


def test_an_xlm_roberta_cross_encoder_gives_transformers_logits(tmp_path):
    folder = save_model(tmp_path, "xlm-roberta", "AutoModelForSequenceClassification", type_vocab_size=1)
    save_bert_tokenizer(folder)  # It gives token types that this model has no embedding for.
    documents = [words(30), words(3)]
    with LLM(folder, device="cpu") as llm:
        results = llm.score("a b", documents, pooling_params=PoolingParams(use_activation=False))
        encodings = [llm.get_tokenizer()("a b", each, return_token_type_ids=False) for each in documents]
    assert_close(scores(results), reference_logits(folder, encodings))


def test_a_huge_text_is_refused_or_cut_without_tokenizing_all_of_it(cross_encoder):
    llm, huge = cross_encoder[1], words(40) + " z" * 10**7
    with pytest.raises(ContextLengthError, match=r"32 tokens, but .* have far more.*truncate_prompt_tokens"):
        llm.score("a", huge)
    cut, expected = (llm.score("a", each, truncate_prompt_tokens=-1)[0] for each in (huge, words(40)))
    assert cut.prompt_token_ids == expected.prompt_token_ids


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("a", ["b", words(29)]), {}, "Prompt 1: .* 32 tokens, but the query and the document together have 33"),
        ((["a", "b"], ["a", "b", "c"]), {}, "2 queries and 3 documents"),
        (("a", [None]), {}, "must be text or a list of token ids"),
        (("a", [[256]]), {}, "256, which is not a token id"),
        (("\ud800", "a"), {}, "not valid Unicode"),
        (("a", "b"), {"truncate_prompt_tokens": 4}, "leaves no room for text"),
        (("a", "b"), {"truncate_prompt_tokens": 33}, "at most 32"),
        (("a", "b"), {"truncate_prompt_tokens": 0}, "at least 1"),
        (("a", "b"), {"pooling_params": PoolingParams(dimensions=1)}, "cross-encoder"),
        (("a", "b"), {"pooling_params": {}}, "must be one PoolingParams"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(cross_encoder, arguments, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        cross_encoder[1].score(*arguments, **options)


def test_text_gets_the_checkpoints_prompt_and_case_and_keeps_its_last_special_token_when_cut(tmp_path):
    """Qwen3-Embedding pools an EOS token that its tokenizer appends."""
    size = save_sentencepiece_style(tmp_path).get_vocab_size()
    folder = add_modules(save_model(tmp_path, "llama", vocab_size=size), "LAST")
    template = json.loads((tmp_path / "tokenizer.json").read_text())["post_processor"]
    change_json(tmp_path / "tokenizer.json", post_processor=template | {"single": template["single"][::-1]})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 6, "do_lower_case": True})
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"q": "q "}, "default_prompt_name": "q"})
    with LLM(folder, device="cpu") as llm:
        (result,) = llm.embed("A B C D E F G", truncate_prompt_tokens=-1)
        assert llm.get_tokenizer().convert_ids_to_tokens(result.prompt_token_ids) == [
            *(f"▁{x}" for x in "qabcd"),
            "<s>",
        ]
