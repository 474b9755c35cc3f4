"""The application on a real Ray cluster. The tests share it, so those that change it for good come last."""

import contextlib
import select
import signal
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
import yaml
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.deploy.serve.cluster import SERVE, serve_run, wait_for_processes
from tests.runtime.api.http.serving import ENDLESS, HELLO, KEY, ROOT, events, save_wordy_llama
from tests.runtime.api.responses.support import respond
from tests.runtime.executors.support import FAULTS
from tests.support import SMOLLM2, greedy, random_prompts, spare_port, token_ids, wait_until
from vattn import LLM, AuthenticationError, Client, InvalidRequestError, OverloadedError
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub

COMPLETIONS = "/v1/completions"
MAX_NUM_SEQS = 12
METADATA = [("authorization", f"Bearer {KEY}")]
ENDLESS_CALL = pb.GenerateRequest(prompts=[{"text": "Hi", "request_id": "mine"}], sampling_params={"ignore_eos": True})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_wordy_llama(tmp_path_factory.mktemp("wordy"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, tokenizer=SMOLLM2, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def config(model):
    """The example's config, with a small model on two replicas."""
    config = yaml.safe_load((ROOT / "examples/serve.yaml").read_text())
    arguments = {
        "model": model,
        "tokenizer": SMOLLM2,
        "device": "cpu",
        "max_model_len": 32768,
        "max_num_seqs": MAX_NUM_SEQS,
        "attention_backend": f"{FAULTS}:SlowOnDemand",
    }
    config["applications"][0]["args"] |= arguments | {"min_replicas": 2, "served_model_name": "small"}
    config["applications"][0]["args"] |= {"api_key": [KEY, "second-key"], "allowed-origins": ["https://app.example"]}
    config["applications"][0]["args"] |= {"max_body_size": "1MiB", "max_n": 4, "max_waiting_requests": 2}
    config["applications"][0]["args"] |= {"max_worker_restarts": 0, "shutdown_timeout": 600}
    config["http_options"]["port"], config["grpc_options"]["port"] = spare_port(), spare_port()
    return config


@pytest.fixture(scope="module")
def cluster(config, tmp_path_factory):
    (path := tmp_path_factory.mktemp("config") / "serve.yaml").write_text(yaml.safe_dump(config))
    with serve_run(config["http_options"]["port"], path) as cluster:
        cluster.grpc_address = f"127.0.0.1:{config['grpc_options']['port']}"
        cluster.wait_for_engines(2)
        yield cluster


@pytest.fixture
def site(cluster):
    return cluster.site


@pytest.fixture
def client(cluster):
    with Client(cluster.grpc_address, api_key=KEY, application="default") as client:
        yield client


@pytest.fixture
def slow_steps(cluster):
    with cluster.slow_steps():
        yield


def cached(site, prompt, **more):
    usage = site.ok(COMPLETIONS, {"prompt": prompt, "max_tokens": 1, **more})["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def grpc_health(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        replies = [HealthStub(channel).Check(HealthCheckRequest(service=name)) for name in ("", "liveness")]
        replies.append(next(HealthStub(channel).Watch(HealthCheckRequest())))
    return [each.status == HealthCheckResponse.SERVING for each in replies]


def test_it_is_ready_only_once_an_engine_is(cluster):
    assert (200, False) not in cluster.while_loading
    assert grpc_health(cluster) == [True, True, True]
    assert "/v1/completions" in cluster.site.ok("/openapi.json")["paths"]


def test_a_browser_of_an_allowed_origin_may_call_with_any_of_the_keys(site):
    with site.open("/v1/models", origin="https://app.example", authorization="Bearer second-key") as connection:
        response = connection.getresponse()
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, "https://app.example")


def test_http_gives_what_the_engine_does_whole_and_streamed(site, llm):
    body = {"model": "small", "messages": HELLO, "temperature": 0, "max_tokens": 60, "ignore_eos": True}
    wanted = llm.chat(HELLO, greedy(60))[0].outputs[0].text
    assert site.ok("/v1/chat/completions", body)["choices"][0]["message"]["content"] == wanted
    chunks = site.ok("/v1/chat/completions", body | {"stream": True})
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == wanted
    assert site.ok("/v1/models")["data"][0]["id"] == "small"
    assert site.ok("/v1/models/small")["id"] == "small"
    assert "'org/large' does not exist" in site.refusal("/v1/models/org/large", status=404)
    assert site.metric("http_requests_total", route="/v1/models/{model}", status="404") == 1
    assert site.ok("/detokenize", {"tokens": site.ok("/tokenize", {"prompt": "Hi"})["tokens"]}) == {"prompt": "Hi"}


def test_a_forced_tool_call_comes_back_over_http_and_grpc(site, client):
    tool = {"type": "function", "function": {"name": "rest"}}
    options = {"tools": [tool], "tool_choice": tool}
    message = site.ok("/v1/chat/completions", {"messages": HELLO, **options})["choices"][0]["message"]
    assert message["tool_calls"][0]["function"] == {"name": "rest", "arguments": "{}"}
    assert client.chat(HELLO, greedy(60, ignore_eos=False), **options)[0].outputs[0].tool_calls[0].name == "rest"


def test_an_agents_messages_go_to_the_replica_that_has_their_history(site):
    schema = {"type": "object", "properties": {"days": {"enum": [1]}}, "required": ["days"]}
    tool = {"name": "rest", "input_schema": schema}
    options = {"model": "small", "max_tokens": 99, "tools": [tool], "tool_choice": {"type": "tool", "name": "rest"}}
    messages, history = [{"role": "user", "content": "Hello. " * 300}], 0
    with site.anthropic() as client:
        for _ in range(4):
            with client.messages.stream(messages=messages, **options) as stream:
                reply = stream.get_final_message()
            assert (reply.stop_reason, reply.content[0].name) == ("tool_use", "rest")
            assert reply.usage.cache_read_input_tokens >= history
            history = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
            result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "Done."}
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
        assert client.messages.count_tokens(model="small", messages=messages, tools=[tool]).input_tokens > history


def test_either_replica_continues_a_stored_response(cluster, site):
    options = {"max_output_tokens": 2, "ignore_eos": True}
    first = respond(site, True, input="Remember this. " * 200, **options)
    assert site.ok(f"/v1/responses/{first['id']}") == first
    options |= {"input": "Go on.", "previous_response_id": first["id"]}
    history = first["usage"]["input_tokens"]
    assert respond(site, **options)["usage"]["input_tokens_details"]["cached_tokens"] >= history

    before = cluster.by_engine("prompt_tokens_total")
    while any(tokens == before[engine] for engine, tokens in cluster.by_engine("prompt_tokens_total").items()):
        # With a new salt, the router picks a replica at random.
        assert respond(site, cache_salt=uuid.uuid4().hex, **options)["usage"]["input_tokens"] > history


def test_http_refusals_keep_their_status_and_message(site):
    assert site.refusal(COMPLETIONS, {"prompt": [], "stream": True}) == "The prompt is empty."
    for prompt in (b"{", b"[1.5]", b"[1e99]", b'[{"a": 1}]', b"[" * 5000, rb'"\ud800"', b"[99999999999]", b"null"):
        site.refusal(COMPLETIONS, b'{"prompt": %s}' % prompt)
    site.refusal(COMPLETIONS, {"model": "other", "prompt": "Hi"}, status=404)
    replace(site, key=None).refusal(COMPLETIONS, {"prompt": "Hi"}, status=401)
    replace(site, key=None).ok("/health")


def test_grpc_goes_through_serves_proxy(cluster, client, llm):
    prompts = random_prompts([5, 90, 30])
    assert token_ids(client.generate(prompts, greedy(20))) == token_ids(llm.generate(prompts, greedy(20)))
    pieces = client.stream("Hi", greedy(40))
    assert "".join(piece.outputs[0].text for piece in pieces) == llm.generate("Hi", greedy(40))[0].outputs[0].text
    assert client.model_info().names == ["small"]
    with pytest.raises(InvalidRequestError, match=r"^This model's maximum context"):
        client.generate("Hi", greedy(40_000))
    with Client(cluster.grpc_address, application="default") as stranger, pytest.raises(AuthenticationError):
        stranger.generate("Hi")


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_request(site, stream):
    with site.aborting(), site.open(COMPLETIONS, ENDLESS | {"stream": stream}):
        wait_until(lambda: site.metric("num_requests_running") == 1)
        assert sorted(engine["running"] for engine in site.ok("/status")["engines"].values()) == [0, 1]


@pytest.fixture
def stub(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        yield InferenceStub(channel)


@pytest.mark.parametrize("stream", [False, True])
def test_cancelling_a_grpc_call_frees_the_request(site, stub, stream):
    with site.aborting():
        call = (stub.GenerateStream if stream else stub.Generate.future)(ENDLESS_CALL, metadata=METADATA)
        wait_until(lambda: site.metric("num_requests_running") == 1)
        call.cancel()


def test_cancelling_a_stream_that_the_proxy_is_writing_to_frees_the_request(cluster, site):
    """The client reads nothing, and its window holds only a few tokens, so a write stays unfinished."""
    request = pb.GenerateRequest(prompts=[{"text": "Hi"}], sampling_params={"ignore_eos": True, "logprobs": 20})
    window = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0)]
    before = site.metric("generation_tokens_total")
    with grpc.insecure_channel(cluster.grpc_address, window) as channel, site.aborting():
        call = InferenceStub(channel).GenerateStream(request, metadata=METADATA)
        wait_until(lambda: site.metric("generation_tokens_total") > before + 100)
        call.cancel()


def test_abort_reaches_every_replica(cluster, site, stub):
    calls = []
    while not all(cluster.by_engine("num_requests_running").values()):
        calls.append(stub.Generate.future(ENDLESS_CALL, metadata=METADATA))
        wait_until(lambda: site.metric("num_requests_running") == len(calls))
    assert stub.Abort(pb.AbortRequest(request_ids=["mine"]), metadata=METADATA).aborted == len(calls)
    assert {call.result().results[0].outputs[0].finish_reason for call in calls} == {"abort"}


def test_a_prefix_goes_back_to_the_replica_that_has_it(site, client):
    prefixes = random_prompts([130] * 12, seed=1)
    assert max(cached(site, prefix) for prefix in prefixes) < 10
    assert [cached(site, [*prefix, 300, 301]) for prefix in prefixes] == [130] * 12
    assert [client.generate([*prefix, 302], greedy(1))[0].num_cached_tokens for prefix in prefixes] == [130] * 12
    site.ok("/reset_prefix_cache", b"")
    assert max(cached(site, prefix) for prefix in prefixes) < 10


def test_one_prefix_spills_over_and_full_replicas_still_report(cluster, site, slow_steps):
    body = ENDLESS | {"prompt": random_prompts([70], seed=2)[0], "stream": True}

    def open_more(count):
        for _ in range(count):
            calls.enter_context(calls.enter_context(site.open(COMPLETIONS, body)).getresponse())
        return sorted(cluster.by_engine("num_requests_running").values())

    with site.aborting(2 * MAX_NUM_SEQS), ThreadPoolExecutor() as pool, contextlib.ExitStack() as calls:
        assert open_more(6) == [0, 6]
        assert 0 not in open_more(MAX_NUM_SEQS - 6)
        assert open_more(MAX_NUM_SEQS) == [MAX_NUM_SEQS, MAX_NUM_SEQS]
        queued = pool.submit(site.ok, COMPLETIONS, {"prompt": "Hi"})
        wait_until(lambda: site.metric("num_requests_waiting") == 1)  # in a replica, where it is admitted fairly
        assert (site.metric("num_requests_running"), queued.done()) == (2 * MAX_NUM_SEQS, False)
        calls.close()
        assert queued.result()["choices"]


def test_the_limits_hold_over_http_and_grpc(site, client, slow_steps):
    site.refusal(COMPLETIONS, {"prompt": "a" * 2**20}, status=413)
    assert "--max-n" in site.refusal(COMPLETIONS, {"prompt": "Hi", "n": 5})
    for prompt, n, flag in [("a" * 2**20, 1, "--max-body-size"), ("Hi", 5, "--max-n")]:
        with pytest.raises(InvalidRequestError, match=flag):
            client.generate(prompt, greedy(1, n=n))
    with contextlib.ExitStack() as calls:
        body = ENDLESS | {"prompt": random_prompts([70], seed=3)[0], "stream": True}
        for _ in range(2 * MAX_NUM_SEQS):
            calls.enter_context(calls.enter_context(site.open(COMPLETIONS, body)).getresponse())
        sockets = [calls.enter_context(site.open(COMPLETIONS, ENDLESS)).sock for _ in range(3)]
        (refused,), _, _ = select.select(sockets, [], [], 60)
        assert b" 429 " in refused.recv(100)
        with pytest.raises(OverloadedError):
            client.generate("Hi")
    wait_until(lambda: not site.metric("num_requests_running") and site.send(COMPLETIONS, {"prompt": "Hi"})[0] == 200)


def test_a_call_is_refused_only_when_every_replica_is_full(cluster, site, client, slow_steps):
    prompt = random_prompts([70], seed=4)[0]  # which draws each call to the replica that had the first
    filling = ENDLESS | {"prompt": [prompt] * 4, "n": 4, "stream": True}
    with site.aborting(32), contextlib.ExitStack() as calls:
        calls.enter_context(calls.enter_context(site.open(COMPLETIONS, filling)).getresponse())
        assert client.generate(prompt, greedy(1))[0].finished
        assert calls.enter_context(calls.enter_context(site.open(COMPLETIONS, filling)).getresponse()).status == 200
        site.refusal(COMPLETIONS, {"prompt": prompt}, status=429)


def test_sleep_reaches_every_replica(cluster, site):
    site.ok("/sleep", b"")
    try:
        assert site.ok("/is_sleeping") == {"is_sleeping": True}
        assert [*cluster.by_engine("kv_cache_mapped_bytes").values()] == [0, 0]
        assert "asleep" in site.refusal(COMPLETIONS, {"prompt": "Hi"}, status=503)
    finally:
        site.ok("/wake_up", b"")
    assert site.ok("/is_sleeping") == {"is_sleeping": False}


def test_the_handle_has_async_llms_methods(cluster, llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    wanted = llm.chat(question, greedy(20, ignore_eos=False))[0].outputs[0].text
    script = """if True:
        import runpy, pytest, ray.serve, vattn
        runpy.run_path("examples/serve_handle.py", run_name="__main__")
        llm, params = ray.serve.get_app_handle("default"), vattn.SamplingParams(temperature=0, max_tokens=30)
        whole = llm.generate.remote(["Hi", [5, 6]], sampling_params=params).result()
        pieces = llm.options(stream=True).stream.remote([5, 6], params)
        assert [token for piece in pieces for token in piece.outputs[0].token_ids] == whole[1].outputs[0].token_ids
        with pytest.raises(vattn.InvalidRequestError, match="empty"):
            llm.generate.remote("").result()
        with pytest.raises(vattn.InvalidRequestError, match="--runner pooling"):
            llm.embed.remote("Hi").result()
    """
    assert wanted in cluster.run(sys.executable, "-c", script)


def test_a_replica_that_may_not_restart_its_dead_worker_is_replaced(cluster, site):
    before = cluster.by_engine("num_requests_running").keys()
    with site.open(COMPLETIONS, ENDLESS | {"stream": True}) as connection:
        response = connection.getresponse()
        workers = cluster.processes("ray::WorkerActor")
        assert len(workers) == 2
        for worker in workers:
            worker.kill()
        assert "failed" in events(response.read())[-1]["error"]["message"]
    wait_until(lambda: site.send("/health")[0] == 503)
    assert grpc_health(cluster) == [False, True, False]
    wait_for_processes(lambda: len(cluster.by_engine("num_requests_running").keys() - before) == 2)
    site.ok("/health")
    site.ok(COMPLETIONS, {"prompt": "Hi"})


def test_a_replica_that_is_scaled_down_takes_nothing_new_and_stays_for_its_streams(cluster, site, config, tmp_path):
    def follow(response, seen):
        while not done.is_set():
            seen.append(response.readline())
            assert seen[-1] == b"\n" or b'"finish_reason":null' in seen[-1]

    config["applications"][0]["deployments"] = [{"name": "Engine", "autoscaling_config": {"max_replicas": 1}}]
    (smaller := tmp_path / "smaller.yaml").write_text(yaml.safe_dump(config))
    done, streams, readers = threading.Event(), [], []
    with contextlib.ExitStack() as calls, ThreadPoolExecutor(2 * MAX_NUM_SEQS) as pool:
        try:
            while not all(cluster.by_engine("num_requests_running").values()):
                connection = calls.enter_context(site.open(COMPLETIONS, ENDLESS | {"stream": True}))
                streams.append([])
                readers.append(pool.submit(follow, calls.enter_context(connection.getresponse()), streams[-1]))
            with cluster.slow_steps():
                cluster.run(SERVE, "run", "--non-blocking", smaller)
                wait_for_processes(lambda: len(cluster.by_engine("num_requests_running")) == 1)
            before, finished = [*map(len, streams)], site.metric("request_success_total", finished_reason="length")
            for _ in range(4):
                site.ok(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1, "ignore_eos": True})
            assert site.metric("request_success_total", finished_reason="length") == finished + 4
            wait_until(lambda: all(len(seen) > count + 1000 for seen, count in zip(streams, before, strict=True)))
            assert len(cluster.processes("ray::WorkerActor")) == 2
        finally:
            done.set()
        for reader in readers:
            reader.result()
    wait_until(lambda: len(cluster.processes("ray::WorkerActor")) == 1)


def test_ctrl_c_ends_serve_run_and_all_that_it_started(cluster):
    with cluster.stopping(signal.SIGINT):
        pass
