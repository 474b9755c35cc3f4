"""The text of a response and of its events.

A response repeats its request's instructions and tools, which can be large. So they are encoded once, as its *head*.
The fields have a fixed order, which lets the store cut a response apart without parsing it. Cutting at a key is safe
because a JSON string never holds a bare quote or newline.
"""

import re
from collections.abc import Iterable

from vattn.runtime.api.calls.json_parts import Json, encode_items, to_json
from vattn.runtime.api.common.error_reports import ErrorReport
from vattn.runtime.errors import InvalidRequestError

EVENT_END = "\n\n"
LAST_EVENT = re.compile(r"event: response\.(?:completed|incomplete)\n")
_STATUS_KEY, _OUTPUT_KEY, _RESPONSE_KEY = ',"status":', ',"output":[', ',"response":'


def encode_sent(name: str, values: Iterable[object]) -> str:
    """Encode values that a client has sent, as the items of an array without its brackets."""
    try:
        return "".join(encode_items(values))
    except ValueError:
        raise InvalidRequestError(f"{name} has a number that is too large.") from None
    except RecursionError:
        raise InvalidRequestError(f"{name} is nested too deeply.") from None


def response_head(response_id: str, settings: Json) -> str:
    fields = [f'{{"id":"{response_id}"']
    for name, value in settings.items():
        text = f"[{encode_sent(name, value)}]" if isinstance(value, list) else encode_sent(name, [value])
        fields.append(f'"{name}":{text}')
    return ",".join(fields)


def response_json(head: str, status: str, output: Iterable[Json] = (), **outcome: object) -> str:
    fields = dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]) | outcome
    return f'{head}{_STATUS_KEY}"{status}",{to_json(fields)[1:-1]}{_OUTPUT_KEY}{"".join(encode_items(output))}]}}'


def event(kind: str, number: int, fields: Json) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, 'sequence_number': number, **fields})}{EVENT_END}"


def response_event(kind: str, number: int, response: str) -> str:
    start = event(kind, number, {}).removesuffix("}" + EVENT_END)
    return f"{start}{_RESPONSE_KEY}{response}}}{EVENT_END}"


def response_in(events: str) -> str:
    """The response in the first of these events."""
    return events[events.index(_RESPONSE_KEY) + len(_RESPONSE_KEY) : events.index("}" + EVENT_END)]


def id_of(response: str) -> str:
    start = len('{"id":"')
    return response[start : response.index('"', start)]


def output_of(response: str) -> str:
    """The output's items, without the array's brackets."""
    return response[response.rindex(_OUTPUT_KEY) + len(_OUTPUT_KEY) : -len("]}")]


def failure_events(first_events: str, number: int, report: ErrorReport) -> str:
    """End a stream that began with `first_events` and has had `number` events. Some clients read only one of these."""
    created = response_in(first_events)
    code = (
        "rate_limit_exceeded" if report.status == 429 else "invalid_prompt" if report.status < 500 else "server_error"
    )
    error = {"code": code, "message": report.message}
    failed = response_json(created[: created.rindex(_STATUS_KEY)], "failed", error=error)
    return event("error", number, error | {"param": None}) + response_event("response.failed", number + 1, failed)
