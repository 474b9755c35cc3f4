"""Fuzzes the routes that sleep, pause, reset and change adapters: a few in any order, while a stream is running."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import requests
from hypothesis import strategies as st

from benchmarks.fuzz_cases import Strategy, mostly, some_of, text

STREAM = {"prompt": [*range(40, 80)], "max_tokens": 32, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
DEFAULT_MODES = {"/pause": "abort", "/sleep": "wait"}


class Control(NamedTuple):
    path: str
    query: dict[str, object]
    body: dict[str, object] | None = None

    @property
    def aborts(self) -> bool:
        return self.query.get("mode", DEFAULT_MODES.get(self.path)) == "abort"


def cases(models: Sequence[str], adapters: Mapping[str, str]) -> Strategy:
    """The stream's model, and the controls. An adapter's path is always local, so the server never asks the Hub."""

    def one_of(*values: object) -> Strategy:
        return mostly(st.sampled_from(values), text, 20)

    model, mode, level = one_of(*models), one_of("keep", "wait", "abort"), one_of(0, 1, 2)
    queries = {
        "/sleep": {"model": model, "level": level, "mode": mode},
        "/wake_up": {"model": model, "tags": st.lists(one_of("weights", "kv_cache", "scheduling"), max_size=2)},
        "/pause": {"mode": mode, "clear_cache": one_of("true", "false")},
        "/resume": {},
        "/reset_prefix_cache": {"model": model},
    }
    controls = [
        st.builds(Control, st.just(path), some_of(options, 4) if options else st.just({}), st.none())
        for path, options in queries.items()
    ]
    if adapters:
        name = one_of(*adapters, "another", models[0])
        paths = st.sampled_from([f"{path}{end}" for path in adapters.values() for end in ("", "", "/..", "/missing")])
        load = st.fixed_dictionaries({"lora_name": name, "lora_path": paths}, optional={"load_inplace": st.booleans()})
        bodies = {"/v1/load_lora_adapter": load, "/v1/unload_lora_adapter": st.fixed_dictionaries({"lora_name": name})}
        controls += [st.builds(Control, st.just(path), st.just({}), body) for path, body in bodies.items()]
    return st.tuples(st.sampled_from(models), st.lists(st.one_of(controls), min_size=1, max_size=5))


class Controller:
    """Checks that no control fails with a 5xx, and that none changes a stream's tokens. Some may end it early."""

    def __init__(self, session: requests.Session, url: str, adapters: Mapping[str, str], timeout: float) -> None:
        self._session, self._url, self._adapters, self._timeout = session, url, adapters, timeout
        self._expected: dict[str, list[int]] = {}  # by model

    def send(self, case: tuple[str, list[Control]], tally: Counter[str]) -> None:
        model, controls = case
        if model not in self._expected:
            self._expected[model] = _token_ids(self._stream(model))
        expected, may_be_aborted = self._expected[model], False
        with self._stream(model) as stream:
            for control in controls:
                response = self._post(control)
                assert response.status_code in (200, 400, 404), response.text
                may_be_aborted |= response.ok and control.aborts
                tally[str(response.status_code)] += 1
            self._undo()
            tokens = _token_ids(stream)
        assert tokens == (expected[: len(tokens)] if may_be_aborted else expected), (tokens, expected)
        tally["whole streams" if tokens == expected else "aborted streams"] += 1

    def _undo(self) -> None:
        controls = [Control("/wake_up", {}), Control("/resume", {})]
        for name, path in self._adapters.items():
            body = {"lora_name": name, "lora_path": path, "load_inplace": True}
            controls.append(Control("/v1/load_lora_adapter", {}, body))
        for control in controls:
            assert (response := self._post(control)).ok, response.text

    def _post(self, control: Control) -> requests.Response:
        path, query, body = control
        return self._session.post(self._url + path, params=query, json=body, timeout=self._timeout)

    def _stream(self, model: str) -> requests.Response:
        """It returns once the server has accepted the request."""
        body = STREAM | {"model": model, "stream": True}
        response = self._session.post(f"{self._url}/v1/completions", json=body, stream=True, timeout=self._timeout)
        assert response.ok, response.text
        return response


def _token_ids(stream: requests.Response) -> list[int]:
    *events, done, _ = stream.text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert done == "data: [DONE]", stream.text
    assert all("choices" in chunk for chunk in chunks), stream.text
    return [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", ())]
