"""A worker with no tensors. It carries out steps on a model of pages, and asserts all that a device would need."""

from collections import Counter
from dataclasses import dataclass

from vattn.kvmem.errors import OutOfMemoryError
from vattn.kvmem.geometry import round_up
from vattn.kvmem.plan import Map, Unmap
from vattn.kvmem.pool import MARGIN, Pool
from vattn.protos.worker_pb2 import StepResult
from vattn.workers.spec.plan_messages import read_plan

VOCABULARY = 5


def digests(tokens):
    """For each position, a number that depends on every token up to it, as its K and V do."""
    chain = [0]
    for token in tokens:
        chain.append(hash((chain[-1], token)))
    return chain[1:]


def next_token(digest):
    return digest % VOCABULARY


class Device:
    """It gives the pool `capacity` bytes. When that falls below what the pool holds, it takes nothing away."""

    def __init__(self):
        self.capacity, self.used = 2**60, 0

    def memory(self):
        return MARGIN + self.capacity - self.used, 2**60

    def create(self, size):
        self.used += size
        return 0

    def release(self, handle, size):
        self.used -= size


@dataclass(eq=False)
class Page:
    start: int
    content: list  # for each byte, what was written there; all buffers of a group go together
    holders: int = 0


@dataclass
class Sequence:
    tokens: list
    computed: int
    label: tuple  # the salt, and how many resets came before its admission: K and V must cross neither
    scored_from: int | None
    prompt_length: int


class SimulatedWorker:
    recycles = False  # whether a new request's prefix may be copied into the pages that its slot had before

    def __init__(self, geometry, decode_tile, device=None, draft_tokens=0, block_tokens=0):
        self.block_tokens = block_tokens
        self.geometry, self.decode_tile, self.draft_tokens = geometry, decode_tile, draft_tokens
        self.device = device or Device()
        self.pool = Pool(self.device, geometry.page_bytes)
        self.pages = {}  # by (group, reqId), then by start
        self.touched = {}  # by (group, reqId, start): the last step that used the mapping
        self.lent = set()  # the pages that snapshots hold without mapping them, as (group, the lender's reqId, start)
        self.sequences = {}
        self.groups = []
        self.host = {}  # by block, for each group: its bytes
        self.mapped_bytes = self.mappings = 0
        self.peak_mappings = 0

    def run(self, step, labels):
        """`labels` has one for each admitted reqId."""
        plan, result = read_plan(step.memory), StepResult()
        self._step = plan.step
        self._admit(step, labels)
        if self.recycles:
            self._erase_recycled_pages(plan)
        self._call(plan.now)
        for group, req_id, start, end, source in plan.copies:
            self._write(group, req_id, start, self._read(group, source, start, end), first=True)
        self._transfer(step)
        assert len(set(step.req_ids)) == len(step.req_ids)
        rows = list(zip(step.req_ids, step.counts, strict=True))
        for index, (req_id, count) in enumerate(rows):
            if self.draft_tokens:
                sequence = self.sequences[req_id]
                assert 0 <= sequence.computed - step.min_starts[index] <= self.draft_tokens
                assert step.drafts[index] == max(sequence.computed + count - len(sequence.tokens), 0)
            self._compute(index, req_id, count, result)
        self._call(plan.ahead)  # after the step, so that it can neither use these maps nor survive these unmaps
        self.pool.resize(plan.pool_bytes)
        result.pool_bytes = self.pool.size
        return result

    def _admit(self, step, labels):
        for req_id in step.released:
            del self.sequences[req_id]
        for admission in step.admitted:
            assert admission.req_id not in self.sequences
            tokens, sampling = memoryview(admission.token_ids).cast("i").tolist(), admission.sampling
            scored_from = sampling.prompt_logprobs_from if sampling.HasField("prompt_logprobs") else None
            self.sequences[admission.req_id] = Sequence(
                tokens, admission.num_computed_tokens, labels[admission.req_id], scored_from, admission.prompt_length
            )
        if step.HasField("shared_prefixes"):
            self.groups = [(group.length, list(group.req_ids)) for group in step.shared_prefixes.groups]
        members = [req_id for _, req_ids in self.groups for req_id in req_ids]
        assert len(set(members)) == len(members), "a request is in two groups"
        for length, req_ids in self.groups:
            assert set(req_ids) <= set(self.sequences), "a group names a request that is not running"
            heads = {(each.label[0], *each.tokens[:length]) for each in map(self.sequences.get, req_ids)}
            assert [len(head) for head in heads] == [1 + length], "a group does not share its prefix"

    def _erase_recycled_pages(self, plan):
        """Those that no other slot will hold, once the plan's unmaps are done. A copy may overwrite only these."""
        unmaps = {call[:3] for call in plan.now if isinstance(call, Unmap)}
        dropped = Counter(self.pages.get((group, req_id), {}).get(start) for group, req_id, start in unmaps)
        for copy in (copy for copy in plan.copies if not copy.start):
            for start, page in self.pages.get((copy.group, copy.req_id), {}).items():
                if page.holders - dropped[page] == 1 and (copy.group, copy.req_id, start) not in unmaps:
                    page.content[:] = [None] * len(page.content)

    def _transfer(self, step):
        for each in step.restores:
            for group, start, end in self._ranges(each):
                self._write(group, each.req_id, start, self.host[each.block][group][start - end :])
        for each in step.saves:
            assert each.req_id not in step.req_ids, "a block is saved while its slot is written"
            self.host[each.block] = {at[0]: self._read(at[0], each.req_id, *at[1:]) for at in self._ranges(each)}

    def _ranges(self, transfer):
        """(group, start, end) for the bytes of a slot that a transfer copies."""
        geometry = self.geometry
        if transfer.HasField("state_block"):
            size = self.block_tokens * geometry.token_bytes
            start = transfer.state_block * size
            return [(len(geometry.kv_groups), start, min(start + size, geometry.state_bytes))]
        return [(n, *map(each.bytes_for, (transfer.start, transfer.end))) for n, each in enumerate(geometry.kv_groups)]

    def _compute(self, index, req_id, count, result):
        sequence = self.sequences[req_id]
        start, end = sequence.computed, sequence.computed + count
        length, drafts = len(sequence.tokens), max(end - len(sequence.tokens), 0)
        assert count > drafts
        assert drafts <= (self.draft_tokens if count - drafts == 1 else 0)
        tokens = sequence.tokens[:end]
        for _ in range(drafts):  # two in three are right
            digest = digests(tokens)[-1]
            tokens.append(next_token(digest + (digest // VOCABULARY % 3 == 0)))
        chain = digests(tokens)
        reach = round_up(end, self.decode_tile if count - drafts == 1 else self.geometry.tile)
        if size := self.geometry.state_bytes:
            group = len(self.geometry.kv_groups)
            if start:
                assert self._read(group, req_id, 0, size) == [(chain[start - 1], sequence.label)] * size, "wrong state"
            self._write(group, req_id, 0, [(chain[-1], sequence.label)] * size)
        for group, layers in enumerate(self.geometry.kv_groups):
            width, tile = layers.token_bytes, self.geometry.tile
            first = max(start - layers.window + 1, 0) // tile * tile * width if layers.window else 0
            wanted = [cell for digest in chain for cell in [(digest, sequence.label)] * width]
            self._write(group, req_id, start * width, wanted[start * width :])
            read = self._read(group, req_id, first, reach * width)
            assert read[: end * width - first] == wanted[first:], "wrong K and V"
        sequence.computed = end
        if sequence.scored_from is not None:
            positions = range(max(start + 1, sequence.scored_from), min(end + 1, sequence.prompt_length))
            if positions:  # a token's rank is its position
                zeros = [0] * len(positions)
                result.logprobs.add(index=index, position=positions[0], ranks=positions, token_ids=zeros, values=zeros)
        while len(sequence.tokens) <= end and sequence.tokens == tokens[: len(sequence.tokens)]:
            sequence.computed = len(sequence.tokens)  # the drafts up to here were right
            sequence.tokens.append(next_token(chain[sequence.computed - 1]))
        result.counts.append(len(sequence.tokens) - length)
        result.token_ids.extend(sequence.tokens[length:])

    def _pieces(self, group, req_id, start, end):
        """(page, slice of it) for a range of a slot."""
        pages = self.pages.get((group, req_id), {})
        for page in (pages[at] for at in sorted(pages)):
            if start < end and page.start <= start < page.start + len(page.content):
                stop = min(end, page.start + len(page.content))
                self.touched[group, req_id, page.start] = self._step
                yield page, slice(start - page.start, stop - page.start)
                start = stop
        assert start == end, "the step touches an address with no page"

    def _read(self, group, req_id, start, end):
        return [cell for page, part in self._pieces(group, req_id, start, end) for cell in page.content[part]]

    def _write(self, group, req_id, start, cells, first=False):
        """A copy gives new pages their `first` content, which a later branch in the same step may have aliased."""
        for page, part in self._pieces(group, req_id, start, start + len(cells)):
            assert not (first and any(page.content)), "a copy overwrites a page"
            assert first or page.holders == 1, "a shared page is written"
            assert first or (group, req_id, page.start) not in self.lent, "a borrowed page is written"
            page.content[part] = cells[page.start + part.start - start : page.start + part.stop - start]

    def _call(self, calls):
        for call in calls:
            pages = self.pages.setdefault((call.group, call.req_id), {})
            if isinstance(call, Map):
                self._map(call, pages)
            else:
                assert self.touched.pop(call[:3], -1) <= call.fence < self._step, "an unmapping is not fenced"
                self._count(call.group, pages.pop(call.start), -1)

    def _map(self, call, pages):
        assert call.end <= self.geometry.groups[call.group].bytes_for(self.geometry.max_tokens)
        assert all(call.end <= at or at + len(page.content) <= call.start for at, page in pages.items())
        at = call.start
        while at < call.end:
            fresh = call.source is None
            pages[at] = Page(at, [None] * (call.end - at)) if fresh else self.pages[call.group, call.source][at]
            try:
                self._count(call.group, pages[at], 1)
            except OutOfMemoryError as error:
                raise AssertionError("more is mapped than was granted") from error
            at += len(pages[at].content)
        assert at == call.end

    def _count(self, group, page, change):
        size, buffers = len(page.content), self.geometry.groups[group].buffers
        self.mappings += change * buffers
        self.peak_mappings = max(self.peak_mappings, self.mappings)
        page.holders += change
        if page.holders == max(change, 0):  # the first holder came, or the last went
            self.mapped_bytes += change * size * buffers
            for _ in range(buffers):
                self.pool.take(size) if change > 0 else self.pool.give(0, size)
