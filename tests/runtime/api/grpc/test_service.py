"""The service as a client in any language meets it: through the generated stubs."""

import asyncio
import contextlib
import socket

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.api.grpc.serving import aborts, self_signed, serve
from tests.runtime.api.http.serving import gate_for
from tests.support import greedy, wait_until
from vattn import LLM, ConfigError, __version__
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub
from vattn.runtime.api.grpc.service import InferenceService

HELLO = {"text": "Hello"}


def request(*prompts, **params):
    return pb.GenerateRequest(prompts=prompts, sampling_params={"ignore_eos": True} | params)


def failure(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        list(call(*arguments, **options))
    return caught.value.code(), caught.value.details()


@pytest.fixture
def stub(channel):
    return InferenceStub(channel)


def test_a_batch_takes_text_ids_and_chat_with_shared_or_own_parameters(stub, llm):
    messages = [{"role": "user", "content": "Hi"}]
    own = {"token_ids": {"ids": [5, 6]}, "sampling_params": {"temperature": 0, "max_tokens": 2}, "request_id": "mine"}
    results = stub.Generate(request(HELLO, own, {"chat": {"messages": messages}}, temperature=0, max_tokens=5)).results
    expected = llm.generate(["Hello", [5, 6], messages], [greedy(5), greedy(2), greedy(5)])
    assert [(result.prompt_index, result.finished) for result in results] == [(0, True), (1, True), (2, True)]
    assert [result.outputs[0].text for result in results] == [result.outputs[0].text for result in expected]
    assert [result.prompt_token_ids for result in results] == [result.prompt_token_ids for result in expected]
    assert results[1].request_id == "mine"


def test_temperature_zero_differs_from_unset(stub):
    def different_outputs(**params):
        return len(
            {each.text for each in stub.Generate(request(HELLO, n=4, max_tokens=4, **params)).results[0].outputs}
        )

    assert (different_outputs(temperature=0), different_outputs(seed=0)) == (1, 4)


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (request(), "no prompts"),
        (request({}), "text, token_ids or chat"),
        (request(HELLO, {"token_ids": {"ids": [-1]}}), "Prompt 1: The prompt has -1"),
        (request(HELLO, max_tokens=0), "max_tokens"),
        (request(HELLO, temperature=float("nan")), "temperature"),
        (request({"chat": {}}), "at least one message"),
        (request({"chat": {"messages": [{"role": "user", "extra_json": "{"}]}}), "not valid JSON"),
        (request({"chat": {"messages": [{"role": "user", "extra_json": '{"role": 1}'}]}}), "cannot set role"),
        (request({"chat": {"chat_template_kwargs_json": "[" * 100_000}}), "not valid JSON"),
        (request({"chat": {"chat_template_kwargs_json": "[]"}}), "JSON object"),
        (request({"chat": {"messages": [{"role": "u"}], "chat_template_kwargs_json": r'{"mood": "\ud800"}'}}), "lone"),
        (request(HELLO | {"sampling_params": pb.SamplingParams.FromString(b"\xf8\x07\x01")}), "does not know"),
    ],
)
def test_a_bad_request_is_an_invalid_argument(stub, method, bad, cause):
    code, details = failure(getattr(stub, method), bad)
    assert code == StatusCode.INVALID_ARGUMENT
    assert cause in details


numbers, tokens = st.integers(-2, 3), st.sampled_from([-1, 0, 2, 49151, 49152, 2**31 - 1])
reals = st.floats() | st.floats(0, 1)
odd_params = st.fixed_dictionaries(
    {"max_tokens": st.integers(0, 3)},
    optional=dict.fromkeys(["n", "top_k", "min_tokens", "logprobs", "prompt_logprobs"], numbers)
    | dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], reals)
    | {"logit_bias": st.dictionaries(tokens, reals, max_size=1), "stop": st.lists(st.text(max_size=1), max_size=1)},
)
odd_prompts = st.builds(pb.Prompt, text=st.text()) | st.builds(
    pb.Prompt, token_ids=st.builds(pb.TokenIds, ids=st.lists(tokens, max_size=2))
)


@settings(max_examples=150)
@given(prompt=odd_prompts, params=odd_params)
def test_any_request_is_answered_or_refused(stub, prompt, params):
    try:
        code = stub.Generate.with_call(request(prompt, **params), timeout=60)[1].code()
    except grpc.RpcError as error:
        code = error.code()
    assert code in (StatusCode.OK, StatusCode.INVALID_ARGUMENT)


def test_whole_outputs_come_in_one_piece_each(stub):
    wanted = request(HELLO, HELLO, max_tokens=9)
    wanted.whole_outputs = True
    accepted, *rest = stub.GenerateStream(wanted)
    assert [(result.prompt, len(result.outputs)) for result in accepted.results] == [("Hello", 0)] * 2
    pieces = [(each.prompt_index, len(each.outputs[0].token_ids)) for reply in rest for each in reply.results]
    assert sorted(pieces) == [(0, 9), (1, 9)]


def test_cancelling_a_unary_call_frees_its_requests(stub, llm):
    with aborts(llm, 2):
        call = stub.Generate.future(request(HELLO, n=2))
        wait_until(lambda: llm.stats().running == 2)
        call.cancel()


def test_a_connection_that_closes_frees_its_requests(stub, channel, llm):
    with aborts(llm):
        call = stub.GenerateStream(request(HELLO))
        next(call), next(call)
        channel.close()


def test_a_client_that_does_not_read_holds_up_no_other(stub, served, llm):
    with aborts(llm), grpc.insecure_channel(served.address, [("grpc.http2.bdp_probe", 0)]) as slow:
        before = llm.stats().generation_tokens
        unread = InferenceStub(slow).GenerateStream(request(HELLO, logprobs=20))
        wait_until(lambda: llm.stats().generation_tokens > before + 500)  # several times its 64 KiB window
        assert list(stub.GenerateStream(request(HELLO, max_tokens=9), timeout=60))[-1].results[0].finished
        unread.cancel()


def test_abort_ends_only_the_prompts_with_that_id(stub, llm):
    with aborts(llm, 2):
        unary = stub.Generate.future(request(HELLO | {"request_id": "a"}))
        stream = stub.GenerateStream(request(HELLO | {"request_id": "b"}))
        wait_until(lambda: llm.stats().running == 2)
        assert stub.Abort(pb.AbortRequest(request_ids=["a", "other"])).aborted == 1
        assert unary.result().results[0].outputs[0].finish_reason == "abort"
        assert stub.Abort(pb.AbortRequest(request_ids=["a", "b"])).aborted == 1
        assert list(stream)[-1].results[0].outputs[0].finish_reason == "abort"


def test_an_abort_between_acceptance_and_the_engine_is_not_lost(llm):
    async def run():
        service = InferenceService(["model"], gate_for(llm))
        async with contextlib.aclosing(service.generate_stream(request(HELLO))) as replies:
            await service.abort(pb.AbortRequest(request_ids=[(await anext(replies)).results[0].request_id]))
            return [reply async for reply in replies]

    with aborts(llm):
        assert asyncio.run(asyncio.wait_for(run(), 30))[-1].results[0].outputs[0].finish_reason == "abort"


def test_model_and_memory_information(stub, llm):
    assert stub.GetModelInfo(pb.GetModelInfoRequest()) == pb.ModelInfo(
        names=["first", "second"],
        max_model_len=32768,
        vocab_size=49152,
        has_tokenizer=True,
        has_chat_template=True,
        version=__version__,
    )
    with aborts(llm):
        call = stub.GenerateStream(request(HELLO))
        next(call), next(call)
        memory = stub.GetMemoryInfo(pb.GetMemoryInfoRequest())
        call.cancel()
    assert memory.running == 1
    assert 0 < memory.token_bytes <= memory.live_bytes <= memory.mapped_bytes <= memory.ceiling_bytes <= 256 * 2**20


def test_reflection_describes_the_services(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"vattn.v1.Inference", "grpc.health.v1.Health"} < set(database.get_services())
    service = DescriptorPool(database).FindServiceByName("vattn.v1.Inference")
    assert service.methods_by_name["GenerateStream"].server_streaming


def test_the_key_guards_everything_but_health(llm):
    with serve(llm, api_keys=("secret",)) as served, grpc.insecure_channel(served.address) as channel:
        stub = InferenceStub(channel)
        for method in pb.DESCRIPTOR.services_by_name["Inference"].methods:
            message = getattr(pb, method.input_type.name)()
            for metadata in ([], [("authorization", "Bearer wrong")]):
                assert failure(getattr(stub, method.name), message, metadata=metadata)[0] == StatusCode.UNAUTHENTICATED
        assert failure(ProtoReflectionDescriptorDatabase(channel).get_services)[0] == StatusCode.UNAUTHENTICATED
        assert stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=[("authorization", "Bearer secret")]).names
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING


def test_health_and_status_codes_follow_the_engine(wordy):
    with LLM(wordy, device="cpu") as llm, serve(llm) as served, grpc.insecure_channel(served.address) as channel:
        stub, health, endless = InferenceStub(channel), HealthStub(channel), request({"token_ids": {"ids": [1]}})
        watch = health.Watch(HealthCheckRequest(service="vattn.v1.Inference"), timeout=60)
        assert next(watch).status == HealthCheckResponse.SERVING
        llm.sleep()
        assert failure(stub.Generate, endless)[0] == StatusCode.UNAVAILABLE
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        llm.wake_up()
        assert next(watch).status == HealthCheckResponse.SERVING
        running = stub.GenerateStream(endless)
        next(running), next(running)
        llm.close()
        assert failure(lambda: running) == (StatusCode.INTERNAL, "The engine is closed.")
        assert failure(stub.Generate, endless) == (StatusCode.UNAVAILABLE, "The engine is closed.")
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        assert health.Check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING


def test_stopping_lets_running_calls_finish(llm):
    with serve(llm) as served, grpc.insecure_channel(served.address) as channel:
        stub = InferenceStub(channel)
        call = stub.GenerateStream(request(HELLO, max_tokens=100))
        next(call)
        stopping = served.stop(grace=60)
        assert list(call)[-1].results[0].outputs[0].finish_reason == "length"
        stopping.result()


def test_a_taken_port_is_a_config_error(llm, served):
    with pytest.raises(ConfigError, match=f"{served.address}.*in use"), serve(llm, port=served.port):
        pass
    with socket.socket() as sharer:
        sharer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with pytest.raises(OSError, match="in use"):
            sharer.bind(("127.0.0.1", served.port))


def test_a_key_that_is_not_the_certificates_is_a_config_error(llm):
    with pytest.raises(ConfigError, match="TLS key"), serve(llm, tls=(self_signed()[0], self_signed()[1])):
        pass


@pytest.mark.parametrize("method", pb.DESCRIPTOR.services_by_name["Inference"].methods_by_name)
def test_bytes_that_are_no_message_are_an_invalid_argument(channel, method):
    code, details = failure(channel.unary_stream(f"/vattn.v1.Inference/{method}"), b"\x0a\x7fshort")
    assert (code, "not a valid message" in details) == (StatusCode.INVALID_ARGUMENT, True)
