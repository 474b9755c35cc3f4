"""Command lines and keywords that were written for vLLM."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer

from vattn import LLM, ConfigError
from vattn.cli.main import app
from vattn.runtime.config import EngineConfig
from vattn.runtime.vllm_flags import FLAGS, SHORT_SPELLINGS, TABLE, Arity, Support
from vattn.runtime.vllm_settings import flag_spelling

COMMANDS = typer.main.get_command(app).commands
VLLM = [line.split() for line in Path(__file__).with_name("vllm_0_35_flags.txt").read_text().splitlines()[1:]]


def parsed(line, command="serve"):
    """The arguments that the command would get, without those that have their defaults."""
    context = COMMANDS[command].make_context(command, shlex.split(line))
    given = [name for name in context.params if context.get_parameter_source(name).name == "COMMANDLINE"]
    return {name: list(value) if isinstance(value := context.params[name], tuple) else value for name in given}


def example(flag):
    return flag_spelling(flag.name) + {Arity.SWITCH: "", Arity.SEVERAL: " 7 8"}.get(flag.arity, " 7")


def test_the_table_has_every_flag_of_vllm_once_with_its_values_and_spellings():
    assert len(VLLM) == 338
    assert len(TABLE) == len(FLAGS)
    for arity, spelled, *others in VLLM:
        name = spelled[2:].replace("-", "_")
        assert (name, FLAGS[name].arity.name.lower()) == (name, arity)
        for other in others:
            assert other[2:].replace("-", "_") in FLAGS if other.startswith("--") else SHORT_SPELLINGS[other] == name


def test_help_shows_the_flags_that_work_and_no_others(vattn, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 400)
    shown = set(re.findall(r"--[\w-]+", re.sub(r"\x1b\[[\d;]*m", "", vattn("serve", "-pp", 2, "--help=all")[1])))
    works = {flag_spelling(flag.name) for flag in TABLE if flag.support is Support.WORKS}
    assert shown & set(map(flag_spelling, FLAGS)) == works - {"--rope-scaling", "--rope-theta"}


def test_the_manual_has_every_flag_that_works():
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    works = [flag_spelling(flag.name) for flag in TABLE if flag.support is Support.WORKS]
    assert [flag for flag in works if not re.search(f"`{flag}[` ]", manual)] == []


def test_every_ignored_flag_is_taken_with_one_notice(caplog):
    ignored = [flag for flag in TABLE if flag.support is Support.IGNORED]
    assert parsed("m " + " ".join(map(example, ignored))) == {"model": "m"}
    (notice,) = caplog.messages
    assert set(re.findall(r"--[\w-]+", notice)) == {flag_spelling(flag.name) for flag in ignored}


def test_every_refused_flag_is_refused_by_name_as_a_flag_and_as_a_keyword():
    for flag in (flag for flag in TABLE if flag.support is Support.REFUSED):
        with pytest.raises(ConfigError, match=f"Cannot use {flag_spelling(flag.name)}[ :].*{re.escape(flag.reason)}"):
            parsed(f"m {example(flag)}")
        with pytest.raises(ConfigError, match=f"Cannot use {flag.name}[=:]"):
            LLM("/no/such/model", **{flag.name: 7})


def test_the_flags_for_images_take_vllms_syntax():
    line = """m --limit-mm-per-prompt '{"image": {"count": 2, "width": 512}}' --limit-mm-per-prompt.video=0
        --allowed-media-domains a.example b.example --allowed-local-media-path '' --language-model-only"""
    config = EngineConfig(**parsed(line))
    assert (config.limit_mm_per_prompt, config.language_model_only) == ({"image": 2, "video": 0}, True)
    assert (config.allowed_media_domains, config.allowed_local_media_path) == (("a.example", "b.example"), None)


def test_values_that_ask_for_nothing_are_not_refused(caplog):
    line = """m -dcp 1 -dpl=1 --cpu-offload-gb 0 --task generate --enable-prompt-embeds --no-enable-prompt-embeds
        --speculative-config None --hf-token
        --disable-log-requests --tokenizer-mode auto --disable-mm-embeds"""
    assert parsed(line) == {"model": "m", "speculative_config": "None"}  # which that setting takes as off
    assert len(caplog.messages) == 1
    assert "--disable-log-requests" in caplog.text


def test_all_refusals_come_at_once_before_the_model_is_looked_at_and_show_no_secret(vattn):
    status, _, err = vattn("serve", "/no/such/model", "-dcp", 2, "--hf-token", "hf_secret", "--spec-method=mtp")
    assert (status, err.count("Cannot use"), "hf_secret" in err, "no/such" in err) == (2, 3, False, False)
    assert all(name in err for name in ("--decode-context-parallel-size 2", "--hf-token", "--spec-method"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m", {}),
        ("--port 1 --model=m", {"port": 1}),
        ("-- m", {}),
        ("--served-model-name x m", {"served_model_name": ["x"]}),
        ("--served-model-name=x m", {"served_model_name": ["x"]}),
        ("--served-model-name m x m --port 1", {"served_model_name": ["m", "x"], "port": 1}),
        ("--served-model-name x m --served-model-name y", {"served_model_name": ["x", "y"]}),
        ("m --served_model_name x y.z -tp 2", {"served_model_name": ["x", "y.z"], "tensor_parallel_size": 2}),
        ("--api-key k m", {"api_key": ["k"]}),
        ("m --api-key old --api-key k l", {"api_key": ["k", "l"]}),
        ("--served-model-name x y --model m", {"served_model_name": ["x", "y"]}),
        ("--cudagraph-capture-sizes 1 2 m", {}),
        ("m --max_model_len -1 --seed 1 --seed 2", {"max_model_len": "-1", "seed": 2}),
        ("m --tensor-parallel 4 -q fp8", {"tensor_parallel_size": 4, "quantization": "fp8"}),
        ("m -dp 2 -tp=4", {"data_parallel_size": 2, "tensor_parallel_size": 4}),
        ("m --disable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --no_enable_prefix_caching --enable-prefix-caching", {"enable_prefix_caching": True}),
        ("m --device-memory-utilization=0.5", {"gpu_memory_utilization": 0.5}),
        ("m --kv-cache-memory-bytes 2g", {"kv_cache_memory": "2gB"}),
        ("m -O3 -O 2 -O.mode=3 -cc.pass_config.fuse=true -cc.custom_ops+ -rms_norm --no-async-scheduling", {}),
        ("m --attention-backend FLASH_ATTN --load-format fastsafetensors", {}),
        ("m --exclude-tools-when-tool-choice-none", {}),
        ("m --attention-backend flash-attn", {"attention_backend": "flash-attn"}),
        ("m --chat-template '--x {{ a.b }}=c'", {"chat_template": "--x {{ a.b }}=c"}),
    ],
)
def test_vllms_spellings_and_the_released_ones(line, expected):
    assert parsed(line) == {"model": "m"} | expected


def test_json_values_may_be_given_whole_or_key_by_key():
    line = """m --hf-overrides '{"a": {"b_c": 1}}' --hf_overrides.a.d_e=x.y --hf-overrides.f 0.5 --rope-theta 1e6
        --hf-overrides.architectures+ A,B --hf-overrides.architectures+=C --hf-overrides.g 128K --hf-overrides.h mask"""
    wanted = {"a": {"b_c": 1, "d_e": "x.y"}, "f": 0.5, "architectures": ["A", "B", "C"], "rope_theta": 1e6}
    assert json.loads(parsed(line)["hf_overrides"]) == wanted | {"g": 131072, "h": "mask"}


def test_a_number_with_an_exponent_in_a_config_file_is_a_number(tmp_path):
    (tmp_path / "a.yaml").write_text("revision: 12e45\nhf-overrides:\n  a: 1e6\n  b: -2.5E-3\n  c: '1e6'\n")
    values = parsed(f"m --config {tmp_path}/a.yaml")
    assert (values["revision"], json.loads(values["hf_overrides"])) == ("12e45", {"a": 1e6, "b": -0.0025, "c": "1e6"})


def test_another_revision_flag_is_refused_only_if_it_differs_from_the_models():
    assert parsed("m --revision a --tokenizer-revision a --code-revision a") == {"model": "m", "revision": "a"}
    assert parsed("m --tokenizer-revision main") == {"model": "m"}
    for line in (
        "--code-revision a",
        "--revision a --code-revision main",
        "--revision a --tokenizer t --code-revision a",
    ):
        with pytest.raises(ConfigError, match="Cannot use --code-revision"):
            parsed(f"m {line}")


def test_none_asks_for_the_default_where_it_does_in_vllm():
    keywords = dict.fromkeys(["enable_prefix_caching", "distributed_executor_backend", "attention_backend"])
    assert EngineConfig.of("m", enforce_eager=None, **keywords) == EngineConfig("m")


def test_the_other_commands_take_the_syntax_and_keep_their_own_flags():
    assert parsed("--model m -ia.jsonl -o./b -dp 2 --block-size 16", "batch") == {
        "model": "m",
        "input_file": "a.jsonl",
        "output_file": "./b",
        "data_parallel_size": 2,
    }
    stops = {"model": "m", "prompt": "-", "stop": ["---", "b"], "chat": False}
    assert parsed("m --stop --- - --stop b --raw", "generate") == stops
    assert parsed("--api-key k m", "bench").items() >= {"model": "m", "api_key": "k"}.items()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --tensor-paralel-size 2", "--tensor-parallel-size"),
        ("m --enable-auto-tool-choise", "No such option"),
        ("m --max-num-seq 2", "No such option"),
        ("m --no-block-size", "No such option"),
        ("m --block-size --port 1", "--block-size needs a value"),
        ("m --port", "--port needs a value"),
        ("m --port x", "--port"),
        ("m --dtype.a=1", "--dtype does not take a JSON object"),
        ("m -cc 3 -cc.mode=1", "to be a JSON object"),
        ("m other --served-model-name x", "needs 2 names"),
        ("--port 1", "Missing argument"),
        ("m --api-key=k l", "takes one key, and another word follows it"),
        ("--served-model-name x m --api-key k l", "Give it first, or with --model"),
        ("m --quantization gguf", "(--quantization) must be one of fp8"),
        ("m --config /no/such.yaml", "Cannot read /no/such.yaml"),
    ],
)
def test_a_mistake_stays_an_error(vattn, line, cause):
    status, _, err = vattn("serve", *shlex.split(line))
    assert status == 2
    assert cause in " ".join(re.sub(r"\x1b\[[\d;]*m|│", "", err).split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_defaults_for_the_command_line(tmp_path, encoding):
    text = """\
# a comment
model: m
served-model-name: [1.10, no]
revision: 0123
tensor_parallel_size: 2
no-enable-prefix-caching: true
enforce-eager: false
trust-remote-code: yes
max-model-len: 32k
tokenizer:
enable-prompt-embeds: false
compilation-config:
  pass_config: {fuse: true}
"""
    (file := tmp_path / "a.yaml").write_text(text, encoding, newline="\r\n")
    from_file = {"model": "m", "served_model_name": ["1.10", "no"], "revision": "0123", "tensor_parallel_size": 2}
    from_file |= {"enable_prefix_caching": False, "enforce_eager": False, "trust_remote_code": True}
    from_file |= {"max_model_len": "32k"}
    assert parsed(f"--config {file}") == from_file
    changed = {"model": "n", "served_model_name": ["x"], "tensor_parallel_size": 4, "enable_prefix_caching": True}
    assert parsed(f"n -tp 4 --config={file} --served-model-name x --enable-prefix-caching") == from_file | changed
    assert parsed(f"--config {file} hello", "generate").items() >= {"model": "m", "prompt": "hello"}.items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-model-length: 8", "has the key 'max-model-length'.*Did you mean max-model-len"),
        ("port: 1\napi-key: secret: x", r"line 2, is not valid YAML: (?!.*secret)"),
        ("- port", "a flag's name and its value"),
        ("api-key:", "api-key in .* is empty"),
        ("enforce-eager: maybe", "must be true or false"),
        ("nnodes: 2", "Cannot use --nnodes 2"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        parsed(f"m --config {tmp_path}/a.yaml")


def test_keywords_go_by_the_same_table(caplog):
    keywords = {"swap_space": 4, "disable_log_stats": True, "nnodes": 1, "served_model_name": "x"}
    keywords |= {"attention_backend": "FLASHINFER"}
    config = EngineConfig.of("m", kv_cache_memory_bytes="2g", max_model_len=-1, speculative_config=None, **keywords)
    assert config == EngineConfig("m", kv_cache_memory=2 * 10**9)
    (notice,) = caplog.messages
    assert all(name in notice for name in keywords)
    with pytest.raises(ConfigError, match="port: it is a flag of `vattn serve` alone"):
        EngineConfig.of("m", port=1)
    with pytest.raises(ConfigError, match="Did you mean block_size"):
        EngineConfig.of("m", block_sise=1)
