import threading
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from vattn.workers.checkpoint import read_ahead
from vattn.workers.checkpoint.parameter import Parameter, Source, Stacked, whole
from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.checkpoint.weights import Weights

SHAPE = (4, 1024, 2048)  # 16 MiB


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "model.safetensors"
    save_file({"w": torch.ones(SHAPE, dtype=torch.bfloat16)}, path)
    return path


@pytest.mark.parametrize(
    ("source", "mib"),
    [
        (whole("w", *SHAPE), 16),
        (Source("w", SHAPE, range(2, 4)), 8),
        (Source("w", (1024, 2048), range(1024), dim=1, stacked=Stacked(1, 4)), 4),  # half of every page
        (Source("w", (2048, 1024), range(2048), stacked=Stacked(3, 4, transposed=True)), 4),
    ],
)
def test_the_pages_of_a_ranks_part_are_mapped_and_the_tensor_stays_unread(path, source, mib):
    def mapped_mib():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path)) / 2**20

    with safe_open(path, framework="pt") as file:
        checkpoint, before = Checkpoint([file]), mapped_mib()
        read_ahead.touch_pages(checkpoint.peek_part(source))
        assert mib - 2 <= mapped_mib() - before <= mib + 4  # a fault may map up to 2 MiB around it
        assert checkpoint.unread_names() == ["w"]


@pytest.mark.parametrize("shape", [(), (1,), (0,), (4, 0), (0, 4), (2, 0, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_a_scalar_or_an_empty_tensor_raises_no_error(shape, dtype):
    read_ahead.touch_pages(torch.zeros(shape, dtype=dtype))


def test_a_stored_scalar_is_left_to_the_loader(tmp_path):
    save_file({"beta": torch.tensor(0.5)}, tmp_path / "scalar.safetensors")
    with safe_open(tmp_path / "scalar.safetensors", framework="pt") as file:
        assert Checkpoint([file]).peek_part(Source("beta", (), range(1))) is None


def test_a_packed_or_missing_tensor_is_left_to_the_loader(path):
    with safe_open(path, framework="pt") as file:
        checkpoint = Checkpoint([file])
        assert checkpoint.peek_part(whole("w", 4, 1024, 4096)) is checkpoint.peek_part(whole("v", 8)) is None


def test_it_reads_a_bounded_way_ahead_of_the_loader_and_only_what_will_be_loaded(monkeypatch):
    monkeypatch.setattr(read_ahead, "MAX_WEIGHTS_AHEAD", 20)
    peeked, changed, seen = set(), threading.Condition(), []

    def peek_part(source):
        with changed:
            peeked.add(source.name)
            changed.notify()

    def load(count):
        with changed:
            changed.wait_for(lambda: len(peeked) >= count, timeout=30)
            seen.append("".join(sorted(peeked)))

    weights = Weights(SimpleNamespace(peek_part=peek_part), torch.float32, None)
    weights.skipped = {"b"}
    for name, count in zip("abcde", (3, 3, 4, 4, 4), strict=True):
        weights.declare(Parameter([whole(name, 10)]), lambda _, count=count: load(count))
    weights.load({})
    assert seen == ["acd", "acd", "acde", "acde", "acde"]
    assert "vattn-read" not in {thread.name for thread in threading.enumerate()}
