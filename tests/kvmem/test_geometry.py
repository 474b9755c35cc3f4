from hypothesis import given
from hypothesis import strategies as st

from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec

SPECS = st.builds(CacheSpec, st.integers(1, 2), st.integers(1, 20), st.just(1), st.sampled_from([None, 8, 64]))
GEOMETRIES = st.builds(
    Geometry,
    specs=st.lists(SPECS, min_size=1, max_size=3).flatmap(
        lambda kinds: st.lists(st.sampled_from(kinds), min_size=1, max_size=6).map(tuple)
    ),
    slots=st.just(2),
    max_tokens=st.integers(1, 300),
    page_bytes=st.sampled_from([16, 64, 96]),
    interleaved=st.booleans(),
    tile=st.sampled_from([1, 3, 16]),
)


@given(GEOMETRIES)
def test_each_layer_is_in_the_group_of_its_spec(geometry):
    placed = {layer: group.spec for group in geometry.groups for layer in group.layers}
    assert placed == dict(enumerate(geometry.specs))
    assert len(geometry.groups) == len(set(geometry.specs))
    assert sum(group.buffers * group.token_bytes for group in geometry.groups) == geometry.token_bytes


@given(GEOMETRIES)
def test_an_aligned_slot_is_the_shortest_of_whole_pages_and_tiles(geometry):
    def whole(tokens):
        return tokens % geometry.tile == 0 and geometry.bytes_for(tokens) == tokens * geometry.token_bytes

    aligned = geometry.aligned().max_tokens
    assert [tokens for tokens in range(geometry.max_tokens, aligned + 1) if whole(tokens)] == [aligned]


@given(GEOMETRIES.map(Geometry.aligned), st.integers(0, 20_000))
def test_the_longest_request_is_the_longest_that_the_ledger_maps(geometry, ceiling):
    ledger = Ledger(geometry, ceiling, eager_allocation=False)
    plan = ledger.commit(ceiling)
    ledger.confirm(plan, plan.pool_bytes)
    longest = ledger.longest_request
    req_id = ledger.take(longest)
    assert ledger.table.mapped_bytes == geometry.bytes_for(longest)
    assert longest == geometry.max_tokens or not ledger.grow(req_id, longest + geometry.tile)
