"""Small random models against transformers."""

import itertools
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.images.models import CHATS, GREEDY, IMAGE_TOKEN, A, B, assert_matches, file_of, picture, save_model, user
from tests.runtime.engine.replicas import harm_under_load
from tests.runtime.executors.support import rank_process
from tests.text_models import change_json
from vattn import LLM, Chat, ConfigError, InvalidRequestError
from vattn.cli.dry_run import report
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ContextLengthError
from vattn.workers.execution import vision_runner
from vattn.workers.execution.vision_runner import VisionRunner
from vattn.workers.vision.tower import Tower


@pytest.fixture
def encoded(monkeypatch):
    """How many images each call of the tower had."""
    counts, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda self, images: counts.append(len(images)) or encode(self, images))
    return counts


@pytest.mark.parametrize(
    "model_type", ["idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3"]
)
@pytest.mark.parametrize("step_tokens", [512, 19])
def test_each_family_matches_transformers_whole_and_in_chunks(folder_of, model_type, step_tokens, encoded, caplog):
    folder = folder_of(model_type)
    with LLM(folder, device="cpu", max_num_batched_tokens=step_tokens) as llm:
        results = llm.chat(CHATS, GREEDY)
    assert not [record for record in caplog.records if record.name.startswith("vattn")]
    assert_matches(folder, CHATS, results)
    assert sum(encoded) == 6


@pytest.mark.parametrize(("model_type", "step_tokens"), [("gemma4", 19), ("gemma4_moe", 90)])
def test_gemma_4_matches_transformers_with_causal_attention_and_with_both_ways(
    folder_of, model_type, step_tokens, caplog
):
    with LLM(folder_of(model_type), device="cpu", max_num_batched_tokens=step_tokens) as llm:
        results = llm.chat(CHATS, GREEDY)
    assert not [record for record in caplog.records if record.name.startswith("vattn")]
    assert_matches(folder_of(model_type), CHATS, results)


def test_gemma_4_attends_both_ways_also_in_a_context_shorter_than_its_window(tmp_path):
    folder = save_model(tmp_path, "gemma4_moe", sliding_window=1024)
    with LLM(folder, device="cpu", max_model_len=200) as llm:
        assert_matches(folder, CHATS[:1], llm.chat(CHATS[0], GREEDY))


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"])
def test_the_cache_knows_an_image_by_its_content(folder_of, model_type, encoded):
    folder, first = folder_of(model_type), [user("Look: ", A, "What is this?")]
    later, other = [*first, {"role": "assistant", "content": "Noise."}, user(B)], [user("Look: ", B, "What is this?")]
    with LLM(folder, device="cpu") as llm:
        (before,) = llm.chat(first, GREEDY)
        (as_file,) = llm.chat([user("Look: ", file_of(A, "WEBP", lossless=True), "What is this?")], GREEDY)
        assert (as_file.num_cached_tokens, sum(encoded)) == (len(before.prompt_token_ids) - 1, 1)
        (different,) = llm.chat(other, GREEDY)
        assert different.prompt_token_ids == before.prompt_token_ids
        assert different.num_cached_tokens <= before.prompt_token_ids.index(IMAGE_TOKEN)
        (continued,) = llm.chat(later, GREEDY)
        if model_type in ("idefics3", "qwen3_vl"):  # The others have no snapshot where this chat leaves the first.
            assert sum(encoded) == 3
    assert_matches(folder, [first, first, other, later], [before, as_file, different, continued])


def test_a_preempted_request_keeps_its_images_and_positions(folder_of):
    folder, params = folder_of("qwen3_vl"), replace(GREEDY, max_tokens=100, logit_bias={IMAGE_TOKEN: -100})
    chats = [[user(picture(64, 64, seed), "Go on.")] for seed in range(4)]
    with LLM(folder, device="cpu") as llm:
        expected = [each.outputs[0].token_ids for each in llm.chat(chats, params)]
    settings = {"kv_cache_memory": "576KiB", "page_size": "64KiB", "max_num_batched_tokens": 24, "max_model_len": 200}
    with LLM(folder, device="cpu", **settings) as llm:
        assert [each.outputs[0].token_ids for each in llm.chat(chats, params)] == expected
        assert llm.stats().preemptions


@pytest.mark.parametrize(
    ("model_type", "largest"), [("idefics3", 40), ("qwen3_vl", 64), ("gemma3", 16), ("gemma4", 64)]
)
def test_the_warm_up_encodes_as_much_as_the_largest_image(folder_of, model_type, largest, monkeypatch):
    """Only a GPU's worker runs it, to reserve the tower's memory."""
    runners, build = [], VisionRunner.__init__
    monkeypatch.setattr(vision_runner, "MIN_BATCH_TOKENS", 1)
    monkeypatch.setattr(VisionRunner, "__init__", lambda self, *rest: runners.append(self) or build(self, *rest))
    with LLM(folder_of(model_type), device="cpu") as llm, torch.inference_mode():
        assert llm.chat([user(picture(300, 300))], GREEDY)[0].prompt_token_ids.count(IMAGE_TOKEN) == largest
        assert runners[0].warm_up_tower()[0].shape[1] >= largest


def test_two_ranks_match_transformers_also_after_sleep_and_a_workers_death(folder_of):
    folder, params = folder_of("qwen3_5"), replace(GREEDY, max_tokens=24)
    with LLM(folder, device="cpu", tensor_parallel_size=2, distributed_executor_backend="mp") as llm:
        assert_matches(folder, CHATS, llm.chat(CHATS, GREEDY))
        llm.sleep()
        llm.wake_up()
        expected, token_ids = llm.chat(CHATS[1], params)[0].outputs[0].token_ids, []
        harm_under_load(llm, rank_process(llm, 1).kill)
        for piece in llm.stream(Chat(CHATS[1]), params):
            token_ids += piece.outputs[0].token_ids
        assert (token_ids, llm.stats().restarts) == (expected, 1)


@pytest.fixture(scope="module")
def qwen(folder_of):
    with LLM(
        folder_of("qwen3_vl"), device="cpu", limit_mm_per_prompt={"image": 3, "video": 0}, max_model_len=150
    ) as llm:
        yield llm


def test_vllms_multi_modal_data_gives_what_the_chat_does(qwen):
    (expected,) = qwen.chat(CHATS[0], GREEDY)
    token_ids = qwen.get_tokenizer().encode(expected.prompt)
    prompts = [{"prompt": expected.prompt}, {"prompt_token_ids": token_ids}]
    prompts = [prompts[0] | {"multi_modal_data": {"image": A}}, prompts[1] | {"multi_modal_data": {"image": [A]}}]
    for result in qwen.generate(prompts, replace(GREEDY, n=2)):
        assert [each.token_ids for each in result.outputs] == [expected.outputs[0].token_ids] * 2


def test_a_users_text_cannot_spell_an_image(qwen):
    (result,) = qwen.chat([user("<image>", A, "<image>")], GREEDY)
    assert result.prompt_token_ids.count(IMAGE_TOKEN) == 32


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([user(A, A, A, A)], "4 images; the most is 3. See --limit-mm-per-prompt"),
        ([user(A, b"text")], "Image 2 cannot be used. It is not a PNG"),
        ([user(picture(1000, 2))], "1000 by 2, which the model cannot take"),
        ([user(5)], "must be a URL"),
        ([{"role": "user", "content": [{"type": "video_url"}]}], "type 'video_url'; only text and image_url"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "type 'input_audio'"),
        ({"prompt": "No token.", "multi_modal_data": {"image": A}}, "1 images, but the prompt has 0"),
        ({"prompt": "<image>", "multi_modal_data": {"video": A}}, "only the key image, not .*video"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause(qwen, prompt, message):
    with pytest.raises(InvalidRequestError, match=message):
        qwen.generate([prompt], GREEDY)


def test_images_that_overflow_the_context_are_refused(qwen):
    with pytest.raises(ContextLengthError, match="end of image 3, which takes 64"):
        qwen.chat([user(*[picture(64, 64)] * 3)])


def test_gemma_refuses_an_image_that_no_step_can_hold(folder_of):
    with LLM(folder_of("gemma3"), device="cpu", max_num_batched_tokens=15) as llm:
        with pytest.raises(InvalidRequestError, match=r"16 tokens in one step.*--max-num-batched-tokens"):
            llm.chat(CHATS[0])
        assert_matches(folder_of("gemma3"), CHATS[2:3], llm.chat(CHATS[2], GREEDY))


@pytest.mark.parametrize("seed", range(3))
def test_gemmas_images_stay_whole_whatever_shares_their_steps(folder_of, seed):
    rng, folder = random.Random(seed), folder_of("gemma3")
    chats = [[user(*(rng.choice([A, B, "x" * rng.randrange(1, 30)]) for _ in range(3)), A)] for _ in range(6)]
    with LLM(folder, device="cpu", max_num_batched_tokens=16 + 9 * seed) as llm:
        results = llm.chat(chats, GREEDY)
    for chat in chats:  # Texts that follow each other are joined by a line break.
        for before, part in itertools.pairwise(chat[0]["content"]):
            if before["type"] == part["type"] == "text":
                before["text"] += "\n"
    assert_matches(folder, chats, results)


@pytest.mark.parametrize("text_only", [False, True])
def test_a_dry_run_says_whether_images_go_in(folder_of, text_only):
    text = report(EngineConfig(folder_of("qwen3_vl"), language_model_only=text_only), {})
    assert ("up to 999 in a prompt" in text) != text_only


def test_processor_settings_change_the_size(folder_of, caplog):
    with LLM(folder_of("qwen3_vl"), device="cpu", mm_processor_kwargs={"max_pixels": 1024, "fps": 2}) as llm:
        assert llm.chat([user(picture(64, 64))], GREEDY)[0].prompt_token_ids.count(IMAGE_TOKEN) == 16
    assert "Ignored in --mm-processor-kwargs: fps" in caplog.text
    with pytest.raises(ConfigError, match="image processor does not work"):
        LLM(folder_of("qwen3_vl"), device="cpu", mm_processor_kwargs={"max_pixels": "many"})


@pytest.mark.parametrize(
    ("model_type", "change"),
    [("qwen3_vl", {"patch_size": 8}), ("idefics3", {"image_mean": [None, 1, 1]}), ("gemma3", {"size": 16})],
)
def test_processor_settings_that_do_not_suit_the_tower_stop_the_start(folder_of, tmp_path, model_type, change):
    change_json(shutil.copytree(folder_of(model_type), tmp_path / "model") / "preprocessor_config.json", **change)
    with pytest.raises(ConfigError, match="image processor does not work"):
        LLM(tmp_path / "model", device="cpu")


def test_a_checkpoint_without_its_tower_serves_text_if_told_to(folder_of, tmp_path):
    folder = shutil.copytree(whole := folder_of("idefics3"), tmp_path / "model")
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "vision_model" not in name}, path)
    with pytest.raises(ConfigError, match=r"lacks the vision tower's weight.*--language-model-only"):
        LLM(folder, device="cpu")
    for settings in (
        {"language_model_only": True},
        {"limit_mm_per_prompt": {"image": 0}},
        # The drafter needs none either.
        {"language_model_only": True, "speculative_config": {"model": str(folder), "num_speculative_tokens": 2}},
    ):
        with LLM(folder, device="cpu", **settings) as llm:
            assert_matches(whole, CHATS[2:3], llm.chat(CHATS[2], GREEDY))
            with pytest.raises(InvalidRequestError, match="takes only text"):
                llm.chat(CHATS[0])


def test_the_processors_settings_are_read_as_transformers_5_saves_them(folder_of, tmp_path):
    folder = shutil.copytree(whole := folder_of("idefics3"), tmp_path / "model")
    settings = json.loads((path := Path(folder, "preprocessor_config.json")).read_text())
    path.unlink()
    Path(folder, "processor_config.json").write_text(json.dumps({"image_processor": settings}), "utf-8-sig")
    with LLM(folder, device="cpu") as llm:
        assert_matches(whole, CHATS[:1], llm.chat(CHATS[0], GREEDY))
