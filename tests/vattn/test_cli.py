"""`vattn generate`, `vattn chat`, and what all commands share."""

import io
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import typer

from vattn import LLM, SamplingParams, __version__
from vattn.cli.main import app
from vattn.runtime.config import EngineConfig

ROOT = Path(__file__).parents[2]
SHORT = ["--device", "cpu", "--max-model-len", "128", "--max-tokens", "8"]
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(scope="module")
def answer(wordy):
    with LLM(wordy, device="cpu", max_model_len=128) as llm:
        yield (
            lambda prompt, **params: (
                llm.generate([prompt], SamplingParams(**{"temperature": 0, "max_tokens": 8} | params))[0]
                .outputs[0]
                .text
            )
        )


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"top", "plot"}))
def test_every_setting_is_a_flag_of_every_command_with_an_engine(command):
    flags = {flag for parameter in COMMANDS[command].params for flag in parameter.opts}
    assert flags >= {"--" + setting.name.replace("_", "-") for setting in fields(EngineConfig)[1:]}


def test_the_manual_names_every_setting():
    manual = (ROOT / "docs/cli.md").read_text()
    assert [
        each.name for each in fields(EngineConfig)[1:] if f"| `--{each.name.replace('_', '-')}`" not in manual
    ] == []


def test_generate_answers_a_message_or_continues_raw_text(vattn, wordy, answer):
    repeating = answer("a b", repetition_penalty=0.2)
    for arguments, expected in [
        (["a b"], answer([said("user", "a b")])),
        (["a b", "--system", "c"], answer([said("system", "c"), said("user", "a b")])),
        (["a b", "--raw", "--repetition_penalty", "0.2", "-tp", "1"], repeating),
        (["a b", "--raw", "--override-generation-config.repetition_penalty=0.2"], repeating),
        (["-", "--raw"], answer("é\nb")),
    ]:
        assert vattn("generate", wordy, *arguments, *SHORT, stdin="\ufeffé\r\nb".encode()) == (0, expected + "\n", "")


def test_chat_remembers_until_it_is_cleared_and_survives_a_long_line(vattn, wordy, answer):
    first = answer([said("user", "a")])
    second = answer([said("user", "a"), said("assistant", first), said("user", "b")])
    status, out, err = vattn("chat", wordy, *SHORT, stdin=b"a\n\n" + b"x" * 200 + b"\nb\n/clear\na")
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    assert "maximum context length is 128" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "{wordy}", ""], "The prompt is empty"),
        (["generate", "{wordy}", "-"], "Standard input is not valid utf-8"),
        (["generate", "{wordy}", "a", "--temperature", "nan"], "temperature must be"),
        (["generate", "{wordy}", "a", "--raw", "--system", "b"], "--system needs a chat template"),
        (["generate", "{wordy}", "a", "--max-model-len", "8", "--max-tokens", "8"], "maximum context length"),
        (["generate", "{wordy}", "a", "--device", "cuda:99"], "cuda:99"),
        (["generate", "{wordy}", "a", "--kv-cache-memory", "lots"], "--kv-cache-memory"),
        (["generate", "{wordy}", "a", "--attention-backend", "magic"], "magic"),
        (["generate", "{wordy}/missing", "a"], "There is no folder"),
        (["generate", "{tiny}", "a"], "needs a tokenizer"),
        (["chat", "{tiny}"], "has no chat template"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(vattn, wordy, tiny, arguments, cause):
    command, *rest = (argument.format(wordy=wordy, tiny=tiny) for argument in arguments)
    status, out, err = vattn(command, "--device", "cpu", *rest, stdin=b"caf\xe9")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("vattn: error: ")
    assert cause in err


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--version"], __version__),
        (["generate", "--help"], "Stream the answer"),
        (["chat", "model", "--dtype", "int8"], "must be one of"),
        (["bench", "model", "--workload", "nothing"], "There is no workload"),
    ],
)
def test_help_and_bad_flags_do_not_wait_for_torch(arguments, text):
    command = [sys.executable, "-X", "importtime", "-m", "vattn", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert text in result.stdout + result.stderr
    assert not {"torch", "transformers"} & {line.split()[-1] for line in result.stderr.splitlines()}


def test_characters_that_the_terminal_lacks_are_replaced(vattn, wordy, answer, monkeypatch):
    expected = answer("a b").encode("ascii", "replace")
    assert b"?" in expected
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
        vattn("generate", wordy, "a b", "--raw", *SHORT)
    assert terminal.buffer.getvalue() == expected + b"\n"


def test_a_closed_pipe_ends_the_command_quietly(wordy):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "vattn", "generate", wordy, "a", "--device", "cpu"]
    result = subprocess.run(command, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")
