"""The order in which waiting requests are admitted."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from vattn.runtime.scheduling.request import Call, Request

MAX_CANDIDATES = 64  # at most so many waiting requests are passed over in one step
TURN, TURN_TOKENS = 32, 32768  # after so many of a call's requests or prompt tokens, the calls behind it have a turn


class WaitingQueue:
    """Requests that have run before come first, and then the calls, in turns."""

    def __init__(self, by_max_tokens: bool = True) -> None:
        self._by_max_tokens = by_max_tokens
        self._again: OrderedDict[Request, None] = OrderedDict()
        self._calls: OrderedDict[Call, OrderedDict[Request, None]] = OrderedDict()
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Request]:
        return chain(self._again, chain.from_iterable(self._calls.values()))

    def candidates(self, passing: Request | None = None) -> Iterator[Request]:
        """The first few. To pass a long prompt, they are other calls', and few of each, so that none hides the rest."""
        if not (long := passing):
            return islice(self, MAX_CANDIDATES)
        most = MAX_CANDIDATES
        again = (request for request in self._again if request.call is not long.call)
        calls = (islice(requests, most // 8) for call, requests in self._calls.items() if call is not long.call)
        return islice(chain(again, chain.from_iterable(calls)), most)

    def add(self, requests: Sequence[Request]) -> None:
        """Those of one call. A batch ends soonest if its longest outputs begin first."""
        known = len(requests) > 1 and all(each.params.max_tokens and not each.streaming for each in requests)
        call = Call(planned=self._by_max_tokens and known)
        if call.planned:
            requests = sorted(requests, key=lambda request: -request.max_tokens_left)
        for request in requests:
            request.call = call
        if requests:
            self._calls[call] = OrderedDict.fromkeys(requests)
            self._size += len(requests)

    def put_first(self, request: Request) -> None:
        self.discard(request)
        self._again[request] = None
        self._again.move_to_end(request, last=False)
        self._size += 1

    def discard(self, request: Request) -> None:
        call = request.call
        if request in self._again:
            del self._again[request]
        elif request in self._calls.get(call, ()):
            del self._calls[call][request]
            call.served += 1
            call.served_tokens += request.prompt_length
            if not self._calls[call]:
                del self._calls[call]
            elif call.served >= TURN or call.served_tokens >= TURN_TOKENS:
                call.served = call.served_tokens = 0
                self._calls.move_to_end(call)
        else:
            return
        self._size -= 1
