"""Looks for input that gets a 5xx, a crash or a hang: schemathesis on HTTP, Hypothesis on gRPC and on batch files.

Usage: python -m benchmarks.fuzz [http] [controls] [grpc] [batch] [--setup NAME] [--cases 10000] [--seed 0]. It makes
tiny random models, and starts a server of its own on 127.0.0.1. It prints a JSON line for each target, or fails with
the case that did it.
"""

import argparse
import asyncio
import contextlib
import json
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc
import hypothesis
import requests
import schemathesis
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from benchmarks import fuzz_cases, fuzz_controls
from benchmarks.fuzz_cases import Names
from benchmarks.fuzz_servers import HANG_SECONDS, SERVERS, Server, save_server, serving
from vattn.deploy.batch.answering import Answerer
from vattn.deploy.batch.dispatch import Dispatcher
from vattn.deploy.batch.entries import read_entries
from vattn.deploy.batch.identity import Identity
from vattn.deploy.batch.output import open_output
from vattn.deploy.batch.progress import Progress
from vattn.deploy.batch.reading import open_input
from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.routes import CALL_ROUTES
from vattn.runtime.config import EngineConfig

TARGETS = ["http", "controls", "grpc", "batch"]
CHECKS = [not_a_server_error, checks.response_schema_conformance, checks.content_type_conformance]
Tally = Counter[str]


def _run(cases: st.SearchStrategy[Any], send: Callable[[Any, Tally], None], count: int, seed: int) -> Tally:
    tally: Tally = Counter()
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate], report_multiple_bugs=False, **quiet)
    @hypothesis.given(cases)
    def check(case: Any) -> None:
        hypothesis.note(repr(getattr(case, "body", "")))  # schemathesis's cases do not print themselves
        send(case, tally)
        tally["cases"] += 1
        if tally["cases"] % 500 == 0:
            print(dict(tally), file=sys.stderr, flush=True)

    check()
    return tally


def _check_choices_stream(text: str) -> None:
    *events, done, _ = text.split("\n\n")
    assert done == "data: [DONE]", text
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert all("choices" in chunk for chunk in chunks)
    assert "choices" in last or last["error"]["type"] == "invalid_request_error", last


def _check_messages_stream(text: str) -> None:
    events = [json.loads(event.partition("\ndata: ")[2]) for event in text.split("\n\n")[:-1]]
    blocks = "(content_block_start (content_block_delta )+content_block_stop )*"
    order = " ".join(event["type"] for event in events)
    was_refused = events[-1].get("error", {}).get("type") == "invalid_request_error"
    assert was_refused or re.fullmatch(f"message_start {blocks}message_delta message_stop", order), text


def _check_responses_stream(text: str) -> None:
    events = [json.loads(event.partition("\ndata: ")[2]) for event in text.split("\n\n")[:-1]]
    assert [event["sequence_number"] for event in events] == [*range(len(events))], text
    response = events[-1]["response"]
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{response['status']}"), text
    assert response["status"] in ("completed", "incomplete") or response["error"]["code"] == "invalid_prompt", text


STREAM_CHECKS = {
    "/v1/completions": _check_choices_stream,
    "/v1/chat/completions": _check_choices_stream,
    "/v1/responses": _check_responses_stream,
    "/v1/messages": _check_messages_stream,
}


@contextlib.contextmanager
def _session(key: str | None) -> Iterator[requests.Session]:
    with requests.Session() as session:
        session.trust_env = False
        session.headers.update({"authorization": f"Bearer {key}"} if key else {})
        yield session


def fuzz_http(url: str, names: Names, count: int, seed: int, key: str | None = None) -> Tally:
    with _session(key) as session:
        schema = schemathesis.openapi.from_dict(session.get(f"{url}/openapi.json").json())
        schema.config.max_stream_events = 10**6  # read each stream to its end
        operations = [each.ok() for each in schema.get_all_operations()]
        with_body = {each.path: each for each in operations if each.path in fuzz_cases.BODIES}
        valid = {path: each.as_strategy(generation_mode=GenerationMode.POSITIVE) for path, each in with_body.items()}
        invalid = [each.as_strategy(generation_mode=GenerationMode.NEGATIVE) for each in with_body.values()]

        # Most cases go to the routes that run a model of the server.
        can_run = [path for path in with_body if path in CALL_ROUTES and names.of_route(path)]

        @st.composite
        def nearly_valid(draw: st.DrawFn) -> Any:
            """A body that would run, with at most one field drawn by schemathesis or spoiled."""
            path = draw(st.sampled_from([*with_body, *can_run * 4]))
            body = draw(fuzz_cases.body(path, names))
            if path.startswith("/v1") and path not in fuzz_cases.POOLING and draw(st.booleans()):
                body |= {"stream": True, "stream_options": {"include_usage": draw(st.booleans())}}
            if (change := draw(st.integers(0, 3))) == 2:
                body |= dict([draw(st.sampled_from([*(draw(valid[path]).body or body).items()]))])
            elif change == 3:
                body = draw(fuzz_cases.spoiled(body))
            return with_body[path].Case(body=json.dumps(body).encode(), media_type="application/json")

        without_body = [each for each in operations if each.path not in with_body]
        others = st.one_of([each.as_strategy() if "{" in each.path else st.just(each.Case()) for each in without_body])
        from_schema = fuzz_cases.mostly(st.one_of(*valid.values(), *invalid), others)

        stored_id = fuzz_cases.LAST_STORED

        def send(case: Any, tally: Tally) -> None:
            nonlocal stored_id
            if isinstance(case.body, bytes):
                case.body = case.body.replace(fuzz_cases.LAST_STORED, stored_id)
            response = case.call(base_url=url, session=session, timeout=HANG_SECONDS)
            rejects = [checks.negative_data_rejection] if case.meta else []
            streamed = response.content.startswith((b"data:", b"event:"))
            case.validate_response(response, checks=[not_a_server_error] if streamed else CHECKS + rejects)
            if streamed:
                STREAM_CHECKS[case.path](response.text)
            if case.path == "/v1/responses" and (found := re.search(rb'"id":"(resp_\w+)"', response.content)):
                stored_id = found[1]
            if undo := {"/sleep": "/wake_up", "/pause": "/resume"}.get(case.path):
                session.post(url + undo, timeout=HANG_SECONDS).raise_for_status()
            tally[str(response.status_code)] += 1
            if response.status_code == 200 and case.path in CALL_ROUTES:
                tally["pooled" if case.path in fuzz_cases.POOLING else "generated"] += 1
                tally["with images"] += isinstance(case.body, bytes) and fuzz_cases.PNG_IN_BASE64 in case.body
            tally["from the schema alone"] += bool(case.meta)

        return _run(fuzz_cases.mostly(nearly_valid(), from_schema, 2), send, count, seed)


def fuzz_control_routes(
    url: str, names: Names, adapters: Mapping[str, str], count: int, seed: int, key: str | None = None
) -> Tally:
    with _session(key) as session:
        controller = fuzz_controls.Controller(session, url, adapters, HANG_SECONDS)
        return _run(fuzz_controls.cases(names.generating, adapters), controller.send, count, seed)


def fuzz_grpc(address: str, names: Names, count: int, seed: int) -> Tally:
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel:

        def send(case: tuple[str, bytes], tally: Tally) -> None:
            name, data = case
            call = channel.unary_stream(f"/vattn.v1.Inference/{name}")(data, timeout=HANG_SECONDS)
            with contextlib.suppress(grpc.RpcError):
                responses = list(call)
            assert call.code() in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT), (call.code(), call.details())
            if name.startswith("Generate") and call.code() == grpc.StatusCode.OK:
                results = [result for each in responses for result in pb.GenerateResponse.FromString(each).results]
                assert sum(result.finished for result in results) == len(pb.GenerateRequest.FromString(data).prompts)
                tally["generated"] += 1
            tally["pooled"] += name in ("Embed", "Score") and call.code() == grpc.StatusCode.OK
            tally[call.code().name] += 1

        return _run(fuzz_cases.grpc_calls(names), send, count, seed)


def fuzz_batch(served: Server, folder: Path, count: int, seed: int) -> Tally:
    """A case is a file. It goes the whole way from reading to rows, on one engine, and is then resumed."""
    source, target = folder / "in.jsonl", folder / "out.jsonl"
    identity = Identity("in", "0", "model", "0", {})
    ((name, setup),) = served.generating.items()
    engine = Answerer(EngineConfig(setup.model, seed=0, **setup.settings), [name], "job")

    def send(data: bytes, tally: Tally) -> None:
        source.write_bytes(data)
        target.unlink(missing_ok=True)
        with open_input(source) as lines:
            with open_output(target, identity, read_entries(lines)) as output:
                engine._job_id = output.job_id
                with contextlib.closing(Progress(lines.count, 0)) as progress:
                    running = Dispatcher([engine], output, progress).run(output.unanswered())
                    runner.run(asyncio.wait_for(running, HANG_SECONDS))
            with open_output(target, identity, entries := read_entries(lines)) as resumed:
                assert (resumed.rows, next(entries, None)) == (lines.count, None)
        rows = [json.loads(row) for row in target.read_bytes().splitlines()]
        assert all(row["response"]["status_code"] < 500 for row in rows), rows
        tally.update(f"rows of {row['response']['status_code']}" for row in rows)
        tally["generated"] += any(not row["error"] for row in rows)

    with contextlib.closing(engine), asyncio.Runner() as runner:
        return _run(fuzz_cases.batch_files(served.names), send, count, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--setup", choices=SERVERS, help="models with many features on, in place of a plain Llama")
    parser.add_argument("--cases", type=int, default=10_000, help="for each target; controls gets a tenth")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    possible = [each for each in TARGETS if (each, arguments.setup) != ("batch", "several")]  # A job has one model.
    if unknown := set(targets := arguments.targets or possible) - set(possible):
        parser.error(f"the targets are {', '.join(possible)}, not {', '.join(unknown)}")

    def report(target: str, fuzz: Callable[[], Tally]) -> None:
        if target in targets:
            start, tally = time.monotonic(), fuzz()
            figures = {"target": target, "seconds": round(time.monotonic() - start), **dict(sorted(tally.items()))}
            print(json.dumps(figures), flush=True)

    with tempfile.TemporaryDirectory() as name:
        folder, count, seed = Path(name), arguments.cases, arguments.seed
        names = (served := save_server(arguments.setup, folder / "models")).names
        if set(targets) != {"batch"}:
            with serving(served, folder) as (url, address):
                report("http", lambda: fuzz_http(url, names, count, seed))
                report("controls", lambda: fuzz_control_routes(url, names, served.adapters, max(count // 10, 1), seed))
                report("grpc", lambda: fuzz_grpc(address, names, count, seed))
        report("batch", lambda: fuzz_batch(served, folder, count, seed))


if __name__ == "__main__":
    main()
