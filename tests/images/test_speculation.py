"""With speculation, prompts that have images get the same tokens as without."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from tests.images.models import CHATS, GREEDY, A, picture, user
from tests.workers.speculation.heads import Mtp
from tests.workers.speculation.support import assert_same, speculating
from tests.workers.speculation.test_same_tokens import ReplayableSdpa, ReplayedPhases, use_replayed_phases
from vattn import LLM

LIMITS = {"device": "cpu", "max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 40}
# With so few tokens to choose from, even a random drafter is often right.
PARAMS = replace(GREEDY, max_tokens=14, temperature=20, seed=1, logit_bias={1: 100, 2: 100})


def with_mtp_head(folder):
    Mtp(SimpleNamespace(config=AutoConfig.from_pretrained(folder).text_config), folder).save()
    return folder


def assert_images_change_nothing(folder, method, tolerance=1e-3, **settings):
    """Later chats begin while earlier ones have drafts. A repeated prompt computes its last token with drafts too."""
    chats, settings = [*CHATS[::-1], [user(picture(40, 40, 5), "And this?")]], LIMITS | settings
    image_token = "<start_of_image>" if AutoConfig.from_pretrained(folder).model_type == "gemma3" else "<image>"
    ends_in_image = {"prompt": f"What is in this picture? {image_token}", "multi_modal_data": {"image": [A]}}

    def run(llm):
        return llm.chat(chats, PARAMS) + llm.chat(CHATS[0], PARAMS) + llm.generate(ends_in_image, PARAMS)

    with LLM(folder, **settings, enforce_eager=True) as plain, speculating(folder, method, **settings) as llm:
        results, stats = run(llm), llm.stats()
        assert_same(results, run(plain), tolerance)
    assert results[-2].num_cached_tokens
    assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize(("model_type", "method"), [("qwen3_vl", "ngram"), ("gemma3", "draft_model")])
def test_the_tokens_are_those_without_speculation(folder_of, model_type, method):
    folder = folder_of(model_type)
    assert_images_change_nothing(folder, {"method": method, "model": folder if method == "draft_model" else None})


def test_an_mtp_head_drafts_in_graphs_between_the_steps_that_have_images(folder_of, tmp_path, monkeypatch):
    use_replayed_phases(monkeypatch)
    folder = with_mtp_head(str(shutil.copytree(folder_of("qwen3_5"), tmp_path / "model")))
    backend = f"{ReplayableSdpa.__module__}:ReplayableSdpa"
    assert_images_change_nothing(folder, {"method": "mtp"}, attention_backend=backend)
    assert ReplayedPhases.replays > 30
    assert not ReplayedPhases.captures
