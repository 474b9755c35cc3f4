"""What import-linter cannot see."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_importing_the_scheduler_loads_no_torch_through_any_packages_init():
    code = "import sys, vattn.runtime.scheduling.scheduler; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_no_folder_has_more_than_16_modules():
    tops = ("csrc", "deploy", "kvmem", "protos", "runtime", "vattn", "workers")
    folders = {init.parent for top in tops for init in (ROOT / top).rglob("__init__.py")}
    assert {folder: count for folder in folders if (count := len(list(folder.glob("[!_]*.py")))) > 16} == {}
