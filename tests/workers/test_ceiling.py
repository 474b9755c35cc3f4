from types import SimpleNamespace

import pytest
import torch

from vattn.workers.execution.kv_cache import cache_ceiling
from vattn.workers.shard import Shard

GIB = 1 << 30


@pytest.mark.parametrize(
    ("card", "share", "ranks", "stages", "usable"),
    [
        (80, None, 1, 1, 77),
        (24, None, 1, 1, 22.08),
        (80, None, 2, 1, 73.6),
        (80, None, 1, 2, 73.6),
        (80, 0.5, 1, 1, 40),
    ],
)
def test_only_an_engines_one_worker_may_take_all_but_3_gib_by_default(card, share, ranks, stages, usable):
    config = SimpleNamespace(kv_cache_memory=None, gpu_memory_utilization=share, pipeline_parallel_size=stages)
    memory = SimpleNamespace(device=torch.device("cuda"), memory=lambda: (0, card * GIB))
    assert cache_ceiling(config, Shard(size=ranks), memory, 10 * GIB) / GIB == pytest.approx(usable - 10, abs=0.05)
