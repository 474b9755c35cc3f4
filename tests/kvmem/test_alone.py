"""kvmem in other people's programs."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_it_imports_neither_ray_nor_transformers():
    script = """
import sys
from vattn.kvmem import KVCache
with KVCache(layers=1, kv_heads=1, head_dim=8, max_requests=1, max_tokens=8) as cache:
    cache.step({cache.take(): 8})
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert modules & {"torch", "ray", "transformers", "grpc"} == {"torch"}


def test_the_decode_loop_example_grows_its_cache(capsys):
    names = runpy.run_path(str(ROOT / "examples" / "decode_loop.py"))
    mapped = [float(size) for size in re.findall(r"([\d.]+) MiB", capsys.readouterr().out)]
    del names["keys"], names["values"]  # views of a closed cache, which a failure's report must not print
    assert len(mapped) == 4
    assert 10 <= mapped[-1] - mapped[0] <= 14  # 750 tokens of 16 KiB
    assert names["x"].isfinite().all()


def test_it_runs_on_a_python_that_was_built_without_memfd_create():
    """Some of conda's builds are, since they are compiled against an old C library."""
    script = """
import os
del os.memfd_create, os.MFD_CLOEXEC
from vattn.kvmem.backends.host import ExportingHostBackend, HostBackend
from vattn.kvmem.kept.journal import Journal
host = HostBackend()
for file in host.fd, ExportingHostBackend().create(4096), Journal().file:
    print(os.readlink(f"/proc/self/fd/{file}").split()[0], os.get_inheritable(file))
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == [f"/memfd:vattn-{name} False" for name in ("kv", "page", "journal")]
