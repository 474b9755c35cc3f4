"""Several real engines behind HTTP and gRPC. No test depends on how long anything takes."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.api.http.serving import HELLO, events
from tests.runtime.executors.support import rank_processes
from tests.runtime.multimodel.support import COMPLETIONS, PROMPT, SHARED, answers_alone, entries, serving
from tests.support import greedy, wait_until
from vattn import AsyncClient, Client, ConfigError, UnavailableError
from vattn.cli.top_view import Reading, view
from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.grpc.service import InferenceService
from vattn.runtime.errors import UnknownModelError
from vattn.runtime.multimodel.loading import load_models
from vattn.runtime.multimodel.settings import SharingSettings, read_specs
from vattn.workers.execution.worker import Worker


@pytest.fixture(scope="module")
def alone(wordy):
    return answers_alone(wordy)


@pytest.fixture(scope="module")
def server(wordy, alone):
    """One model is awake at a time, two have a copy in host memory, and `embedder` is a pooling model."""
    models = entries(wordy, a={"served_model_name": ["a", "org/alias"]}, b={"max_model_len": 300})
    models.append({"model": wordy, "served_model_name": "embedder", "runner": "pooling"})
    sharing = {"max_awake_weights": alone[1], "max_host_weights": 2 * alone[1], "model_turn_seconds": 0.05}
    with serving(models, {"max_waiting_requests": 1}, **sharing) as server:
        server.at_start = server.awake(), server.of_each("host_bytes")
        yield server


def test_the_first_models_start_awake_and_with_copies_in_host_memory(server, alone):
    assert server.at_start == (["a"], {"a": alone[1], "b": alone[1], "c": 0, "embedder": 0})


def test_each_reply_is_its_models_whether_it_woke_from_host_memory_or_not(server, alone):
    tokens, size = alone
    for name in "abcbcbca":
        assert server.tokens(name) == tokens[name]
        assert server.awake() == [name]
        assert sum(server.of_each("host_bytes").values()) <= 2 * size
    assert server.of_each("host_bytes")["c"] == size  # It was used again while a was not, so it has a's room.
    assert server.tokens("org/alias") == server.tokens(None) == tokens["a"]


def test_calls_to_all_models_at_once_are_all_answered(server, alone):
    names = [*"abc"] * 2
    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(server.tokens, names)) == [alone[0][name] for name in names]


def test_every_http_api_takes_the_model(server):
    with server.openai() as client, server.anthropic() as anthropic:
        cards = [(card.id, card.max_model_len == 300) for card in client.models.list()]
        assert cards == [("a", False), ("org/alias", False), ("b", True), ("c", False), ("embedder", False)]
        assert client.models.retrieve("b").max_model_len == 300
        calls = {
            "b": lambda name: client.chat.completions.create(model=name, messages=HELLO, max_tokens=2),
            "c": lambda name: client.responses.create(model=name, input="Hi", max_output_tokens=16),
            "a": lambda name: anthropic.messages.create(model=name, messages=HELLO, max_tokens=2),
            "embedder": lambda name: client.embeddings.create(model=name, input="Hi"),
        }
        for name, call in calls.items():
            assert (call(name).model, server.awake()) == (name, [name])
        assert anthropic.messages.count_tokens(model="c", messages=HELLO).input_tokens
    assert server.ok("/v1/score", {"model": "embedder", "queries": "a", "documents": "b"})["model"] == "embedder"
    assert server.ok("/tokenize", {"model": "b", "prompt": "Hi"})["max_model_len"] == 300
    assert "a, org/alias, b, c, embedder" in server.refusal(COMPLETIONS, {"model": "d", "prompt": "Hi"}, status=404)
    assert "max_tokens" in server.refusal(COMPLETIONS, {"model": "b", "prompt": "Hi", "max_tokens": "x"})
    assert server.awake() == ["embedder"]  # Neither a query nor a malformed body wakes a model.


def test_grpc_takes_the_model(server, alone):
    with Client(server.address, model="b") as client:
        assert [list(each.names) for each in client.list_models()] == server.names
        assert client.generate(PROMPT, greedy(8))[0].outputs[0].token_ids == alone[0]["b"]
        assert client.model_info().max_model_len == 300
        assert client.detokenize(client.tokenize("ab", add_special_tokens=False)) == "ab"
        assert client.memory_info().mapped_bytes
        client.reset_prefix_cache()
    with Client(server.address, model="d") as client, pytest.raises(UnknownModelError, match="Served: a, "):
        client.generate(PROMPT)

    async def embed():
        async with AsyncClient(server.address, model="embedder") as client:
            return len(await client.list_models()), len((await client.embed("Hi"))[0].outputs.embedding)

    assert server.start(embed()).result() == (4, 128)


def test_a_busy_model_is_drained_and_a_full_queue_is_only_its_models(server, alone):
    with ThreadPoolExecutor(5) as pool:
        with server.busy("a"):
            waiting = [pool.submit(server.tokens, "b") for _ in range(3)]
            wait_until(lambda: server.of_each("waiting")["b"] == 3 and server.of_each("state")["a"] == "draining")
            server.refusal(COMPLETIONS, {"model": "b", "prompt": "Hi"}, status=429)
            waiting += [pool.submit(server.tokens, name) for name in "ac"]
            wait_until(lambda: server.of_each("waiting") == {"a": 1, "b": 3, "c": 1, "embedder": 0})
            assert server.metric("model_calls_waiting", model_name="b") == 3
        assert [each.result() for each in waiting] == [alone[0][name] for name in "bbbac"]


def test_a_client_that_leaves_while_it_waits_ends_the_drain(server, alone):
    with server.busy("a"):
        wakes = server.metric("model_wakes_total")
        with server.open(COMPLETIONS, {"model": "b", "prompt": "Hi"}):
            wait_until(lambda: server.of_each("state")["a"] == "draining")
        wait_until(lambda: server.awake() == ["a"])
        assert (server.tokens("a"), server.metric("model_wakes_total")) == (alone[0]["a"], wakes)


def test_a_client_that_does_not_read_its_reply_keeps_no_model_waiting(server, alone):
    async def read(stream, count):
        return [await anext(stream) for _ in range(count)]

    prompts = [{"token_ids": {"ids": PROMPT}}]
    request = pb.GenerateRequest(model="c", prompts=prompts, sampling_params={"max_tokens": 8, "ignore_eos": True})
    stream = InferenceService(server.names, server.gate).generate_stream(request)
    server.start(read(stream, 2)).result()
    assert server.tokens("b") == alone[0]["b"]

    async def close():
        await stream.aclose()

    server.start(close()).result()


def test_sleep_and_wake_up_are_for_one_model_or_for_all(server, alone):
    server.ok("/sleep?model=b", b"")
    assert "b was put to sleep" in server.refusal(COMPLETIONS, {"model": "b", "prompt": "Hi"}, status=503)
    assert [server.ok(f"/is_sleeping{query}")["is_sleeping"] for query in ("?model=b", "")] == [True, False]
    assert server.tokens("c") == alone[0]["c"]
    server.ok("/wake_up?model=b", b"")
    assert server.awake() == ["b"]
    server.ok("/sleep", b"")
    assert (set(server.of_each("state").values()), server.ok("/is_sleeping")) == ({"asleep"}, {"is_sleeping": True})
    server.ok("/reset_prefix_cache", b"")
    server.ok("/wake_up", b"")
    assert server.awake() == ["a"]
    server.refusal("/sleep?model=d", b"", status=404)
    server.refusal("/sleep?model=", b"")


def test_resuming_what_was_never_paused_leaves_a_sleeping_model_able_to_answer(server, alone):
    server.tokens("b")
    server.ok("/resume", b"")
    assert server.tokens("a") == alone[0]["a"]


def test_the_metrics_and_top_show_who_holds_what(server, alone):
    before = server.metric("generation_tokens_total", model_name="c")
    server.tokens("c")
    assert server.metric("generation_tokens_total", model_name="c", engine="2") == before + 8
    assert server.metric("model_device_weight_bytes") == server.metric("model_weight_bytes", model_name="c") == alone[1]
    assert server.metric("model_state", model_name="a", state="asleep") == 1
    assert server.metric("weight_budget_bytes", memory="host") == 2 * alone[1]
    assert server.metric("model_wait_seconds_count", model_name="c") >= 1
    status = server.ok("/status")
    reading = Reading(0, status["model"], status["engines"], status["sharing"])
    rows = [line.split() for line in view("here", reading, reading, 100, 40).plain.split("\n")]
    size = f"{alone[1] / 2**20:.1f}"
    assert rows[0] == ["4", "models", "at", "here"]
    assert [row[:3] for row in rows[3:6]] == [["a", "asleep", "-"], ["b", "asleep", "-"], ["c", "awake", size]]
    assert rows[7][:8] == ["weights", size, "MiB", "of", size, "MiB", "on", "cpu,"]
    assert [row[1:3] for row in rows if row[:1] == ["engine"]] == [["2", "(c),"]]


def test_a_model_whose_worker_dies_for_good_leaves_the_others_serving(wordy, alone):
    models = entries(wordy, "ab", a={"distributed_executor_backend": "mp", "max_worker_restarts": 0})
    with serving(models, max_awake_weights=alone[1], model_turn_seconds=0.05) as server, ThreadPoolExecutor(2) as pool:
        (worker,) = rank_processes()
        with server.busy("a") as stream:
            other = pool.submit(server.tokens, "b")
            wait_until(lambda: server.of_each("state")["a"] == "draining")
            own = pool.submit(server.refusal, COMPLETIONS, {"model": "a", "prompt": "Hi"}, status=503)
            wait_until(lambda: server.of_each("waiting")["a"])
            worker.kill()
            assert "error" in events(stream.read().lstrip())[-1]
        assert other.result() == alone[0]["b"]
        assert "The model a is not available" in own.result()
        with Client(server.address, model="a", retries=0) as client, pytest.raises(UnavailableError, match="died"):
            client.generate(PROMPT)
        assert server.of_each("state") == {"a": "failed", "b": "awake"}
        for path, body in [("/health", None), ("/health/live", None), ("/reset_prefix_cache", b""), ("/wake_up", b"")]:
            server.ok(path, body)
        server.gate.models.frontends[1].close()
        server.refusal("/health/live", status=503)


def test_a_model_that_cannot_wake_is_refused_until_it_can(wordy, alone, tmp_path):
    folder = shutil.copytree(wordy, tmp_path / "model")
    models = entries(wordy, "ab", b={"model": str(folder), "load_format": "auto"})
    with serving(models, max_awake_weights=alone[1], max_host_weights=0, model_turn_seconds=1e6) as server:
        (folder / "model.safetensors").rename(tmp_path / "away")
        for _ in range(2):
            assert "b could not wake" in server.refusal(COMPLETIONS, {"model": "b", "prompt": "Hi"}, status=503)
        assert server.metric("model_failed_wakes_total") == 1
        assert server.tokens("a") == alone[0]["a"]
        (tmp_path / "away").rename(folder / "model.safetensors")
        server.ok("/wake_up?model=b", b"")
        assert (len(server.tokens("b")), server.of_each("error")) == (8, {"a": None, "b": None})


def test_a_model_sleeps_without_a_copy_if_the_host_lacks_the_memory(wordy, alone, monkeypatch, caplog):
    def sleep(worker, keep_weights, real=Worker._sleep):  # Only a GPU's worker has anything to allocate.
        return "There is no room." if keep_weights else real(worker, keep_weights)

    monkeypatch.setattr(Worker, "_sleep", sleep)
    with serving(entries(wordy, "ab"), max_awake_weights=alone[1]) as server:
        assert [server.tokens(name) for name in "ba"] == [alone[0][name] for name in "ba"]
        assert server.of_each("host_bytes") == {"a": 0, "b": 0}
    assert "will read its checkpoint again" in caplog.text


def test_a_model_that_cannot_load_is_named_and_no_engine_is_left(wordy, alone, tmp_path):
    shutil.copy(f"{wordy}/config.json", tmp_path)
    threads = [each for each in threading.enumerate() if each.name == "vattn-engine"]
    specs = read_specs(entries(wordy, "ab", a={"model": str(tmp_path), "load_format": "auto"}), SHARED)
    with pytest.raises(ConfigError, match="For the model a: "):
        load_models(specs, SharingSettings())
    assert [each for each in threading.enumerate() if each.name == "vattn-engine"] == threads
    with pytest.raises(ConfigError, match=r"weights of a take .* --max-awake-weights is 1 KiB"):
        load_models(specs, SharingSettings(max_awake_weights="1KiB"))
