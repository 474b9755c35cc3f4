"""The benchmarks of images, embeddings, LoRA, weight updates and the pause after a kill, on tiny shapes."""

import json
import shutil
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from benchmarks import embeddings, faults, image_chats, inputs, lora, restart_pause, weight_update
from tests.images.models import QWEN_TOWER
from tests.runtime.executors.support import rank_process
from tests.support import random_prompts
from vattn import LLM
from vattn.bench import workloads
from vattn.bench.traces import Row

QWEN = Path(inputs.__file__).with_name("qwen3.5-27b")


def run(script, model, flags=""):
    app = typer.Typer()
    app.command()(script.main)
    flags += " --device cpu --load-format dummy --kv-cache-memory 256MiB --runs 1"
    return CliRunner().invoke(app, [str(model), *flags.split()], catch_exceptions=False)


def lines_of(result):
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture
def small_qwen(tmp_path):
    """The committed shape with smaller sizes, and its image processor as it is."""
    config = json.loads((QWEN / "config.json").read_text())
    config |= {"vision_start_token_id": 1, "image_token_id": 2, "vision_end_token_id": 3, "video_token_id": 4}
    config["vision_config"] |= QWEN_TOWER | {"patch_size": 16, "out_hidden_size": 32}
    text = config["text_config"]
    text |= {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "eos_token_id": 0}
    text |= {"num_hidden_layers": 2, "layer_types": text["layer_types"][2:4], "max_position_embeddings": 1024}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(QWEN / "preprocessor_config.json", tmp_path)
    return tmp_path


def test_later_turns_of_image_chats_find_the_earlier_ones_cached(small_qwen, monkeypatch):
    monkeypatch.setattr(image_chats, "REPLY_TOKENS", 2)
    (line,) = lines_of(run(image_chats, small_qwen, "--chats 2 --turns 3 --image-size 256 256"))
    first = 66 + inputs.QUESTION_TOKENS  # An image is 64 tokens between two markers.
    second = first + 2 + inputs.QUESTION_TOKENS
    assert line["prompt_tokens"] == 2 * (first + second + second + 2 + first)
    assert line["cached_tokens"] >= 2 * (first + second - 2)


def test_an_image_token_in_a_reply_does_not_reach_the_next_prompt(small_qwen):
    chats = inputs.ImageChats(small_qwen, chats=1, size=(8, 8))
    chats.add_replies([[2, 2]])
    (prompt,) = chats.prompts()
    assert prompt["prompt_token_ids"].count(2) == len(prompt["multi_modal_data"]["image"]) == 1


def test_no_run_of_embeddings_finds_the_passages_cached(tiny):
    lines = lines_of(run(embeddings, tiny, "--count 3"))
    assert [(line["embeddings"], line["dimensions"], line["cached_tokens"]) for line in lines] == [(3, 128, 0)] * 2


def test_the_requests_use_all_the_adapters(tiny, monkeypatch):
    monkeypatch.setitem(workloads._SYNTHETIC, "few", [Row(8, 4)] * 3)
    monkeypatch.setattr("vattn.bench.offline.warm_ups", lambda *_: [])
    adapted, loaded, plain = lines_of(run(lora, tiny, "--adapters 3"))
    assert (adapted["workload"], loaded["adapters"], plain["workload"]) == ("few+lora", 3, "few")


def test_an_update_is_timed_only_if_it_changes_the_model(tiny, monkeypatch):
    assert [line["tensors"] for line in lines_of(run(weight_update, tiny))] == [21, 21]
    monkeypatch.setattr(LLM, "update_weights", lambda *_: None)
    assert run(weight_update, tiny).exit_code == 1


def test_a_kill_with_kept_memory_recomputes_little_of_a_dummy_models_prompt(wordy, monkeypatch):
    settings = {"device": "cpu", "load_format": "dummy", "skip_tokenizer_init": True, "keep_memory_on_restart": True}
    with LLM(wordy, **settings) as llm:
        monkeypatch.setattr(faults, "ranks", lambda: [rank_process(llm, 0)])  # A test's ranks are forked.
        _, kill = restart_pause.measure(llm, random_prompts([300])[0], kills=1)
        assert llm.stats().restarts == 1
    assert kill["recomputed_tokens"] < 20
