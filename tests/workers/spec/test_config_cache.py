import json
import subprocess
import sys

import pytest

from tests.families import FAMILIES
from tests.support import TINY
from vattn.workers.spec import model_config as config
from vattn.workers.spec.model_config import ModelConfig, read_model_config

BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VATTN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def folder_of(path, family="mistral", **changes):
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(TINY | FAMILIES[family] | {"model_type": family} | changes))
    return str(path)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cached_config_equals_a_parsed_one(tmp_path, family, monkeypatch):
    parsed, parse = [], config.parse_shape
    monkeypatch.setattr(config, "parse_shape", lambda *given: parsed.append(parse(*given)) or parsed[-1])
    first, second = (folder_of(tmp_path / name, family, eos_token_id=2, **BLOCKS) for name in "ab")
    read_model_config(first)
    (only,) = parsed
    assert read_model_config(second) == ModelConfig(**vars(only), name=second, revision=None, eos_token_ids={2})
    assert len(parsed) == 1


def test_a_changed_config_or_a_damaged_cache_is_parsed_again(tmp_path, cache):
    for window in (33, 34):
        assert read_model_config(folder_of(tmp_path, sliding_window=window)).windows[0] == window
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:20])
    assert read_model_config(str(tmp_path)).windows[0] == 34


def test_the_second_reading_does_without_transformers(tmp_path):
    read_model_config(folder := folder_of(tmp_path))
    script = f"from {config.__name__} import *; import sys; read_model_config({folder!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert config.__name__ in modules
    assert "transformers" not in modules
