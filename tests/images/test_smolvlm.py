"""SmolVLM's real weights against transformers. It takes minutes on a CPU, so it runs only when asked:

VATTN_TEST_SMOLVLM=1 pytest tests/images/test_smolvlm.py
"""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from tests.images.models import GREEDY, assert_matches, user
from tests.runtime.executors.support import rank_process
from vattn import LLM
from vattn.workers.spec.files import SMALL_FILES, locate

IMAGE_TOKEN = 49190
pytestmark = pytest.mark.skipif(not os.environ.get("VATTN_TEST_SMOLVLM"), reason="needs VATTN_TEST_SMOLVLM=1")


def drawing(shape, colour):
    image = Image.new("RGB", (400, 200), "white")
    getattr(ImageDraw.Draw(image), shape)((120, 20, 280, 180), fill=colour)
    return image


def test_one_image_and_several_cached_and_not_and_after_a_workers_death(tmp_path):
    downloaded = locate("HuggingFaceTB/SmolVLM-256M-Instruct", None, [*SMALL_FILES, "*.safetensors"])
    folder = str(shutil.copytree(downloaded, tmp_path / "model"))
    path = Path(folder, "preprocessor_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"size": {"longest_edge": 1024}}))  # 3 tiles, and not 9
    circle, square = drawing("ellipse", "red"), drawing("rectangle", "blue")
    chats = [[user(circle, "What colour is the shape?")], [user(circle, square, "What are the two shapes?")]]
    params = replace(GREEDY, max_tokens=12, ignore_eos=False)
    with LLM(folder, device="cpu", distributed_executor_backend="mp") as llm:
        fresh = [llm.chat(each, params)[0] for each in chats]
        cached = llm.chat(chats, params)
        rank_process(llm, 0).kill()
        recovered = llm.chat(chats, params)
        assert llm.stats().restarts == 1
    assert "red" in fresh[0].outputs[0].text.lower()
    assert fresh[1].num_cached_tokens > 3 * 64
    assert all(IMAGE_TOKEN not in each.prompt_token_ids[each.num_cached_tokens :] for each in cached)
    assert [each.outputs[0].text for each in cached + recovered] == [each.outputs[0].text for each in fresh] * 2
    assert_matches(folder, chats, fresh)
