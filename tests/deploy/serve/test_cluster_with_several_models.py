"""Two models that take turns in one replica, on a real Ray cluster."""

import sys

import pytest
import yaml

from tests.deploy.serve.cluster import serve_run
from tests.runtime.api.http.serving import KEY, ROOT
from tests.support import greedy, spare_port
from vattn import LLM, Client, InvalidRequestError

SHARED = {"device": "cpu", "load_format": "dummy", "max_model_len": 256}
HANDLE_SCRIPT = """
import ray.serve, vattn
llm, params = ray.serve.get_app_handle("default"), vattn.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
pieces = llm.options(stream=True).stream.remote([5, 6], params, model="b")
print("tokens", [token for piece in pieces for token in piece.outputs[0].token_ids])
print("tokens", llm.generate.remote([5, 6], params, model="a").result()[0].outputs[0].token_ids)
"""


def test_http_grpc_and_the_handle_reach_each_model(wordy, tmp_path):
    wanted, models = {}, []
    for name, seed in {"a": 1, "b": 2}.items():
        with LLM(wordy, seed=seed, **SHARED) as llm:
            wanted[name], size = llm.generate([5, 6], greedy(8))[0].outputs[0].token_ids, llm.stats().weight_bytes
        models.append({"model": wordy, "served_model_name": name, "seed": seed})
    assert wanted["a"] != wanted["b"]
    config = yaml.safe_load((ROOT / "examples/serve.yaml").read_text())
    config["applications"][0]["args"] = SHARED | {"models": models, "max_awake_weights": size, "api_key": KEY}
    config["http_options"]["port"], config["grpc_options"]["port"] = spare_port(), spare_port()
    (path := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    with serve_run(config["http_options"]["port"], path) as cluster:
        cluster.wait_for_engines(2)
        site = cluster.site
        assert [card["id"] for card in site.ok("/v1/models")["data"]] == ["a", "b"]
        body = {"prompt": [5, 6], "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        for name in "ba":
            assert site.ok("/v1/completions", body | {"model": name})["choices"][0]["token_ids"] == wanted[name]
        (report,) = site.ok("/status")["sharing"]
        assert [model["state"] for model in report["models"]] == ["awake", "asleep"]
        assert site.metric("model_wakes_total", model_name="b") == 1
        assert site.metric("generation_tokens_total", model_name="b") == 8

        address = f"127.0.0.1:{config['grpc_options']['port']}"
        with Client(address, model="b", api_key=KEY) as client:
            assert client.generate([5, 6], greedy(8))[0].outputs[0].token_ids == wanted["b"]
            assert [list(each.names) for each in client.list_models()] == [["a"], ["b"]]
        with Client(address, model="c", api_key=KEY) as client, pytest.raises(InvalidRequestError, match="Served: a"):
            client.generate([5, 6])
        lines = cluster.run(sys.executable, "-c", HANDLE_SCRIPT).splitlines()
        assert [line for line in lines if line.startswith("tokens")] == [f"tokens {wanted[name]}" for name in "ba"]

        site.ok("/sleep?model=b", b"")
        assert "put to sleep" in site.refusal("/v1/completions", body | {"model": "b"}, status=503)
