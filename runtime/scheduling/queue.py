"""The order in which waiting requests are admitted: by priority, and then by fair queueing between calls.

The queue's clock counts the prompt tokens that it has admitted. When a request becomes its call's next, it gets a
deadline: the time at which its prompt would be done, if the calls that wait then had equal shares. The earliest
deadline goes first. So a short prompt overtakes long ones, calls of many prompts take turns, and since deadlines stand
while the clock advances, no request waits for ever.
"""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vattn.runtime.scheduling.request import Request, RequestGroup

MAX_CANDIDATES = 64  # a step looks at the next requests of this many calls, and then at as many others
AT_ONCE = -1  # a deadline before all others


class _Entry(NamedTuple):
    priority: int
    deadline: int
    number: int  # it breaks ties, so requests are never compared
    cost: int  # what admitting it adds to the clock
    request: Request


class WaitingQueue:
    def __init__(self, by_max_tokens: bool = True, prefix_caching: bool = True) -> None:
        self._by_max_tokens, self._prefix_caching = by_max_tokens, prefix_caching
        self._order: list[_Entry] = []  # sorted: each call's next request, and the requests that were put back
        self._entries: dict[Request, _Entry] = {}
        # Each call's requests. Only the first has an entry.
        self._calls: dict[RequestGroup, OrderedDict[Request, None]] = {}
        self._clock, self._size, self._numbers = 0, 0, itertools.count()

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Request]:
        """Call by call. Calls of several requests will in fact take turns."""
        return itertools.chain.from_iterable(map(self._requests_at, self._order))

    def candidates(self, overtaking: Request | None = None) -> Iterator[Request]:
        """The requests that a step may admit, in order. Only other calls may overtake a running long prompt."""
        excluded, firsts = overtaking and overtaking.group, dict[RequestGroup, Request]()
        for entry in self._order:
            if (call := entry.request.group) is not excluded and call not in firsts:
                firsts[call] = entry.request
                yield entry.request
                if len(firsts) == MAX_CANDIDATES:
                    return
        entries = (entry for entry in self._order if entry.request.group is not excluded)
        requests = itertools.chain.from_iterable(map(self._requests_at, entries))
        yield from itertools.islice((each for each in requests if each is not firsts[each.group]), MAX_CANDIDATES)

    def add(self, requests: Sequence[Request]) -> None:
        """Queue one call's requests. If their priorities differ, those of each priority count as a call."""
        by_priority: dict[int, list[Request]] = {}
        for request in requests:
            by_priority.setdefault(request.params.priority, []).append(request)
        for priority, group in by_priority.items():
            known_lengths = len(group) > 1 and all(each.params.max_tokens and not each.streaming for each in group)
            call = RequestGroup(len(group), priority, paced=self._by_max_tokens and known_lengths)
            if call.paced:  # it ends soonest if its longest outputs begin first
                group.sort(key=lambda request: -request.max_tokens_left)
            for request in group:
                request.group = call
            self._calls[call] = OrderedDict.fromkeys(group)
            self._size += len(group)
            self._enter_next(call, None)

    def put_first(self, request: Request) -> None:
        """Put a request, waiting or not, before all others of its priority."""
        self.discard(request)
        self._enter(_Entry(request.group.priority, AT_ONCE, -next(self._numbers), 0, request))
        self._size += 1

    def put_in_turn(self, request: Request) -> None:
        """Give a request, waiting or not, the deadline of a new call of its length."""
        self.discard(request)
        cost = request.committed_length
        deadline = self._clock + cost * (len(self._calls) + 1)
        self._enter(_Entry(request.group.priority, deadline, next(self._numbers), cost, request))
        self._size += 1

    def admit(self, request: Request) -> None:
        """Remove a request that now runs."""
        cost = self._entries[request].cost if request in self._entries else request.prompt_length
        self.discard(request)  # first, since this request's tokens are part of its call's share
        self._clock += cost

    def discard(self, request: Request) -> None:
        entry, queued = self._entries.pop(request, None), self._calls.get(request.group, ())
        if entry:
            del self._order[bisect.bisect_left(self._order, entry)]
        elif request not in queued:
            return
        self._size -= 1
        if request in queued:
            del self._calls[request.group][request]
            if entry:
                self._enter_next(request.group, request)

    def take_calls(self, stays: Callable[[Request], bool] = lambda _: False) -> list[list[Request]]:
        """Remove the requests, and return those of each call."""
        calls: dict[RequestGroup, list[Request]] = {}
        for request in list(itertools.filterfalse(stays, self)):
            self.discard(request)
            calls.setdefault(request.group, []).append(request)
        return list(calls.values())

    def _enter_next(self, call: RequestGroup, previous: Request | None) -> None:
        if (request := next(iter(self._calls[call]), None)) is None:
            del self._calls[call]
            return
        # A prompt's further choices share its K and V. They cost next to nothing if they follow it closely.
        shares = self._prefix_caching and previous and previous.tokens == request.tokens
        cost = 1 if shares and previous and previous.prompt_key == request.prompt_key else request.prompt_length
        self._enter(_Entry(call.priority, self._clock + cost * len(self._calls), next(self._numbers), cost, request))

    def _enter(self, entry: _Entry) -> None:
        self._entries[entry.request] = entry
        bisect.insort(self._order, entry)

    def _requests_at(self, entry: _Entry) -> Iterator[Request]:
        queued = self._calls.get(entry.request.group, ())
        return iter(queued if entry.request in queued else [entry.request])
