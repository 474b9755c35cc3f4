"""Named adapters on every way in. Which weights a reply came from is judged against transformers' merged model."""

import asyncio
import contextlib
import gc
import json
import math
import shutil
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest
from ray import serve

from tests.deploy.batch.support import read_rows, run, write_lines
from tests.lora import support as lora
from tests.runtime.api.grpc.serving import serve as serve_grpc
from tests.runtime.api.http.serving import HELLO, save_wordy_llama
from tests.runtime.api.updates.support import COMPLETIONS, PROMPT, SCORED, START, assert_serves, error_of, serving
from tests.support import SMOLLM2, greedy
from vattn import LLM, AsyncClient, Client, LoRARequest, SamplingParams
from vattn.cli.top_view import Reading, view
from vattn.deploy.batch.parallel import with_absolute_paths
from vattn.deploy.serve.replica import Replica
from vattn.runtime.api.common.directory import ModelDirectory
from vattn.runtime.api.updates.settings import checked_updates
from vattn.runtime.config import EngineConfig, ServerLimits, UpdateSettings
from vattn.runtime.engine.routing import prefix_hashes
from vattn.runtime.errors import ConfigError, InvalidRequestError, UnknownModelError
from vattn.runtime.multimodel.loading import load_models
from vattn.runtime.multimodel.settings import SharingSettings, read_specs

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
NO_TOKENIZER = lora.ENGINE | {"skip_tokenizer_init": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_wordy_llama(tmp_path_factory.mktemp("wordy"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory, model):
    """The paths of two adapters, and transformers' models: the base, and then with each adapter."""
    requests, merged = lora.save_adapters(tmp_path_factory.mktemp("adapters"), model, *[{"lora_alpha": 64}] * 2)
    return [each.lora_path for each in requests[1:]], merged


@pytest.fixture(scope="module")
def llm(model, saved):
    settings = {"lora_modules": [f"org/sql={saved[0][0]}"], "logprobs_mode": "processed_logprobs"}
    with LLM(model, tokenizer=SMOLLM2, **lora.ENGINE, **settings) as llm:
        yield llm


@pytest.fixture(scope="module")
def site(llm):
    with serving(llm._frontend, ["base", "alias"], allow_runtime_lora_updating=True) as site:
        yield site


def test_model_selects_an_adapter_on_every_http_api(site, llm, saved):
    (path, _), (base, merged, _) = saved
    assert_serves(site, merged, model="org/sql")
    assert_serves(site, base, model="alias")
    plain, adapted = (
        llm.chat(HELLO, greedy(4), lora_request=each)[0].outputs[0].text for each in (None, LoRARequest("x", 1, path))
    )
    assert plain != adapted
    fields = {"model": "org/sql", "temperature": 0}
    chat = site.ok("/v1/chat/completions", fields | {"messages": HELLO, "max_tokens": 4})
    message = site.ok("/v1/messages", fields | {"messages": HELLO, "max_tokens": 4})
    response = site.ok("/v1/responses", fields | {"input": HELLO, "max_output_tokens": 4})
    assert chat["choices"][0]["message"]["content"] == message["content"][0]["text"] == adapted
    assert response["output"][0]["content"][0]["text"] == adapted
    assert {chat["model"], message["model"], response["model"]} == {"org/sql"}
    cards = [(each["id"], each["parent"]) for each in site.ok("/v1/models")["data"]]
    assert cards == [("base", None), ("alias", None), ("org/sql", "base")]
    assert site.ok("/v1/models/org/sql")["root"] == path
    assert site.metric("lora_adapters") >= 1
    assert site.metric("lora_adapter_bytes") > 0
    reading = Reading(time.monotonic(), "base", site.ok("/status")["engines"])
    assert "on the device, in" in view("url", reading, reading, 100, 40).plain


def test_no_request_can_give_a_path(site, saved):
    path = saved[0][1]
    assert "org/sql" in site.refusal(COMPLETIONS, SCORED | {"model": path}, status=404)
    assert "lora_request" in site.refusal(COMPLETIONS, SCORED | {"lora_request": {"lora_name": "x", "lora_path": path}})
    site.refusal(START, b"", status=404)


def test_adapters_are_loaded_replaced_and_unloaded(site, llm, saved, tmp_path):
    (first, second), merged = saved
    body = {"lora_name": "new", "lora_path": str(shutil.copytree(first, tmp_path / "new"))}
    for path in LOAD, UNLOAD:
        replace(site, key=None).refusal(path, body, status=401)
    assert site.send(LOAD, body) == (200, b"Success: LoRA adapter 'new' added successfully.")
    assert_serves(site, merged[1], model="new")
    shutil.copytree(second, tmp_path / "new", dirs_exist_ok=True)
    for change, cause in [
        ({}, "load_inplace"),
        ({"lora_name": "alias"}, "the name of a model"),
        ({"lora_name": ""}, "not empty"),
        ({"lora_path": str(tmp_path / "missing"), "load_inplace": True}, "no folder"),
    ]:
        assert cause in site.refusal(LOAD, body | change)
    assert_serves(site, merged[1], model="new")
    assert site.send(LOAD, body | {"load_inplace": True})[0] == 200
    assert_serves(site, merged[2], model="new")

    found = ModelDirectory(["base"], lambda: [llm._frontend]).resolve("new")
    assert site.send(UNLOAD, {"lora_name": "new"})[0] == 200
    shutil.rmtree(tmp_path / "new")
    assert llm.generate(PROMPT, greedy(1), lora_request=found.adapter)  # A call that has found it keeps it.
    site.refusal(COMPLETIONS, SCORED | {"model": "new"}, status=404)
    site.refusal(UNLOAD, {"lora_name": "new"}, status=404)


def test_grpc_takes_adapters_by_name_alone_and_sends_minus_infinity(llm, saved):
    path, other = saved[0]
    params, by_name = greedy(1, prompt_logprobs=0), LoRARequest("org/sql", 1, other)

    def scores(results):
        return [each.prompt_logprobs[-1][each.prompt_token_ids[-1]].logprob for each in results]

    async def chat(address):
        async with AsyncClient(address) as client:
            return await client.chat(HELLO, params, lora_request=by_name)

    plain, adapted = scores(llm.generate([PROMPT] * 2, params, lora_request=[None, LoRARequest("x", 1, path)]))
    assert abs(plain - adapted) > 1e-3
    with serve_grpc(llm) as served, Client(served.address) as client, Client(served.address, model="org/sql") as sql:
        both = client.generate([PROMPT] * 2, params, lora_request=[None, by_name])
        assert scores([*both, *sql.generate(PROMPT, params)]) == pytest.approx([plain, adapted, adapted], abs=1e-4)
        assert scores(asyncio.run(chat(served.address))) == pytest.approx(scores(sql.chat(HELLO, params)), abs=1e-4)
        assert [(each.names[0], each.parent) for each in client.list_models()] == [("first", ""), ("org/sql", "first")]
        with pytest.raises(UnknownModelError, match="only by name"):
            client.stream(PROMPT, lora_request=LoRARequest("other", 1, other))
        with pytest.raises(InvalidRequestError, match="load_lora_adapter"):
            client.generate(PROMPT, lora_request=replace(by_name, load_inplace=True))
        (row,) = client.generate(PROMPT, SamplingParams(max_tokens=1, top_k=2, logprobs=3))[0].outputs[0].logprobs
        assert min(each.logprob for each in row.values()) == -math.inf


@pytest.mark.parametrize("stream", [False, True])
def test_json_has_a_number_for_minus_infinity(site, stream):
    fields = {"max_tokens": 1, "top_k": 2, "stream": stream}
    assert "-9999" in json.dumps(site.ok(COMPLETIONS, fields | {"prompt": PROMPT, "logprobs": 3}))
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 3}
    assert "-9999" in json.dumps(site.ok("/v1/chat/completions", fields | chat))


def test_the_serve_handle_takes_adapters_by_name_alone(model, saved, monkeypatch):
    (path, other), (base, merged, _) = saved
    monkeypatch.setattr(serve, "get_replica_context", lambda: Mock(replica_id=Mock(unique_id="only")))
    monkeypatch.setattr(gc, "freeze", Mock())
    settings = NO_TOKENIZER | {"model": model, "lora_modules": [f"sql={path}"]}

    def generate(model, name=None):
        params = replace(lora.SCORED, lora_request=name and LoRARequest(name, 1, other))
        return asyncio.run(replica.generate([PROMPT], [params], model))[0]

    with contextlib.closing(Replica(settings, ["base"], ServerLimits())) as replica:
        lora.assert_are_from([base, merged, merged], [generate(None), generate("sql"), generate("base", "sql")])
        with pytest.raises(UnknownModelError, match="only by name"):
            generate(None, "other")


def test_a_batch_job_uses_adapters_and_resumes_only_with_the_same_ones(model, saved, tmp_path, monkeypatch):
    (path, other), merged = saved
    lines, out = write_lines(tmp_path / "in", [SCORED | {"model": "sql"}, SCORED]), tmp_path / "out"

    def job(*modules, **more):
        run(model, lines, out, skip_tokenizer_init=True, enable_lora=True, lora_modules=modules, **more)

    job(f"sql={path}")
    adapted, plain = (row["response"]["body"] for row in read_rows(out))
    assert (adapted["model"], error_of(adapted, merged[1]) < 1e-3, error_of(plain, merged[0]) < 1e-3) == ("sql", 1, 1)
    job(f"sql={shutil.copytree(path, tmp_path / 'moved')}")
    for modules, more, cause in [
        ([f"sql={other}"], {}, "another --lora-modules"),
        ([], {}, "another --lora-modules"),
        ([f"sql={path}"], {"logprobs_mode": "raw_logits"}, "another --logprobs-mode"),
        ([f"{model}={path}"], {}, "both named"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            job(*modules, **more)
    monkeypatch.chdir(tmp_path)
    config = with_absolute_paths(EngineConfig("org/model", enable_lora=True, lora_modules=["a=moved", "b=org/b"]))
    assert config.adapter_paths == {"a": str(tmp_path / "moved"), "b": "org/b"}


def test_with_several_models_an_adapter_has_one_parent_and_nothing_pauses(model, saved):
    (path, _), (_, merged, _) = saved
    entries = [{"model": model, "served_model_name": name} for name in "ab"]
    with pytest.raises(ConfigError, match="2 models have an adapter named sql"):
        read_specs(entries, NO_TOKENIZER | {"lora_modules": [f"sql={path}"]})
    with (
        contextlib.closing(load_models(read_specs(entries, NO_TOKENIZER), SharingSettings())) as models,
        serving(models, [["a"], ["b"]], allow_runtime_lora_updating=True) as site,
    ):
        body = {"lora_name": "sql", "lora_path": path, "load_inplace": True}
        assert "?model=NAME" in site.refusal(LOAD, body)
        assert site.send(f"{LOAD}?model=b", body)[0] == 200
        assert "an adapter of b" in site.refusal(f"{LOAD}?model=a", body)
        site.ok("/sleep?model=a", b"")
        assert_serves(site, merged, model="sql")
        for route in "/pause", "/sleep?level=2", "/sleep?mode=keep", "/wake_up?tags=weights":
            assert "several models" in site.refusal(route, b"")


def test_adapters_share_no_prefix_for_routing():
    assert not {*prefix_hashes([1] * 200, None, b"one")} & {*prefix_hashes([1] * 200, None, b"other")}


def test_settings_that_cannot_work_are_refused_at_the_start(model, monkeypatch):
    plain, with_lora, ipc = EngineConfig(model), EngineConfig(model, enable_lora=True), '{"backend": "ipc"}'
    for settings, configs, cause in [
        ({"allow_runtime_lora_updating": True}, [plain], "needs --enable-lora"),
        ({"weight_transfer_config": '{"backend": "sparse_nccl"}'}, [plain], "the backends that vattn has.*sparse_nccl"),
        ({"weight_transfer_config": ipc}, [plain, plain], "a server of its own"),
        ({"weight_transfer_config": ipc}, [replace(plain, device="cpu")], "LLM.update_weights"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            checked_updates(UpdateSettings(**settings), configs)
    for value, config, is_on in ("True", with_lora, True), ("0", with_lora, False), ("1", plain, False):
        monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", value)
        assert checked_updates(UpdateSettings(), [config]).allow_runtime_lora_updating == is_on
