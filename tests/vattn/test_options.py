"""Flags that are made from the declarations of the settings."""

from dataclasses import fields

import pytest
import typer
from typer.testing import CliRunner

from tests.runtime.api.http.serving import ROOT
from vattn import ConfigError
from vattn.cli.options import with_engine_flags
from vattn.runtime.config import EngineConfig, ServerLimits


def max_model_len(text):
    app, found = typer.Typer(), []

    @app.command()
    @with_engine_flags
    def command(*, settings):
        found.append(EngineConfig("model", **settings).max_model_len)

    CliRunner().invoke(app, ["--max-model-len", text], catch_exceptions=False)
    return found[0]


def test_a_length_may_have_vllms_units():
    lengths = {"4096": 4096, "32k": 32_000, "32K": 32_768, "32.3k": 32_300, "1m": 10**6, "1M": 2**20}
    assert {text: max_model_len(text) for text in lengths} == lengths


@pytest.mark.parametrize("text", ["1.5K", "0k", "k", "32kb"])
def test_a_bad_length_is_refused_with_examples(text):
    with pytest.raises(ConfigError, match="such as 4096, 32k"):
        max_model_len(text)


def test_the_manual_has_every_limit_with_its_default():
    manual = (ROOT / "docs/limits.md").read_text()
    for each in fields(ServerLimits):
        assert f"| `--{each.name.replace('_', '-')}` | {each.default} |" in manual
