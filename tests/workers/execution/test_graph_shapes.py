import pytest
from hypothesis import given
from hypothesis import strategies as st

from vattn.workers.batch import BatchShape
from vattn.workers.execution.graph_shapes import GraphShapes


@pytest.mark.parametrize(
    ("batch", "graph"),
    [
        ((1000, 256, 2), (1024, 256)),
        ((1000, 257, 2), (1024, 512)),
        ((600, 9, 1), (640, 512)),
        ((100, 100, 0), (104, 104)),
        ((1000, 513, 2), None),
        ((1000, 40, 33), None),
        ((1537, 1, 1), None),
    ],
)
def test_a_batch_gets_the_graph_with_the_fewest_tokens_and_then_requests(batch, graph):
    chosen = GraphShapes(512, 8192).smallest_for(BatchShape(*batch))
    assert (chosen and chosen[:2]) == graph


@given(st.integers(1, 1024), st.integers(0, 2000), st.integers(0, 600), st.integers(0, 40), st.integers(2, 900))
def test_the_chosen_graph_is_the_smallest_that_holds_the_batch(max_requests, max_tokens, decodes, prefills, chunk):
    shapes, decodes = GraphShapes(max_requests, max_tokens), max(decodes, not prefills)
    batch = BatchShape(decodes + prefills * chunk, decodes + prefills, prefills)
    holding = [
        shape
        for shape in shapes.all
        if bool(shape.prefills) == bool(prefills) and all(have >= need for have, need in zip(shape, batch, strict=True))
    ]
    assert shapes.smallest_for(batch) == min(holding, default=None)


def test_a_back_end_that_cannot_replay_gets_graphs_for_decoding_alone():
    shapes = GraphShapes(16, 0)
    assert [shape.requests for shape in shapes.all] == [1, 2, 4, 8, 16]
    assert shapes.smallest_for(BatchShape(5, 2, 1)) is None


def test_a_replacement_captures_only_the_largest_graph_of_each_kind():
    shapes = GraphShapes(1024, 8192)
    assert shapes.to_warm_up(only_largest=True) == [(1536, 512, 32), (512, 512, 0)]
    assert sorted(shapes.to_warm_up(only_largest=False)) == sorted(shapes.all)
