import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.checkout import ROOT, copy_source
from tests.support import SMOLLM2, save_random_llama

FOR_PEOPLE = {"Dockerfile", ".md", ".yaml", ".json"}  # in deploy/; no code reads them


def files_under(folder):
    found = {Path(at, name) for at, _, names in os.walk(folder, followlinks=True) for name in names}
    return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Holds source/, and site/, installed from the wheel of its sdist."""
    folder = tmp_path_factory.mktemp("package")
    source = copy_source(folder / "source")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source], check=True)
    [wheel] = folder.glob("*.whl")
    install = ["install", "--no-index", "--no-deps", "--no-compile", "--target", folder / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder


def test_the_wheel_holds_every_module_and_data_file_under_one_name(built):
    assert all(path.exists() for path in (built / "source/vattn").iterdir()), ".dockerignore leaves a folder out"
    missing = files_under(built / "source/vattn") - files_under(built / "site/vattn")
    assert {
        path for path in missing if path.parts[0] != "deploy" or (path.suffix or path.name) not in FOR_PEOPLE
    } == set()
    assert {path.name for path in (built / "site").iterdir() if path.suffix != ".dist-info"} == {"bin", "vattn"}


def test_the_installed_command_runs_outside_the_checkout(built, tmp_path):
    def run(*command):
        env = os.environ | {"PYTHONPATH": str(built / "site")}
        return subprocess.run(command, cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert run(sys.executable, "-c", "import vattn.kvmem.sizes as m; print(m.__file__)").startswith(str(built))
    model = save_random_llama(tmp_path / "model", vocab_size=49152, max_position_embeddings=1024)
    vattn, flags = built / "site/bin/vattn", ["--device", "cpu", "--tokenizer", SMOLLM2]
    assert run(vattn, "generate", model, "Hello", "--max-tokens", "8", *flags).strip()
    assert json.loads(run(vattn, "bench", model, "--workload", "single", *flags))["workload"] == "single"


def test_the_image_finds_a_driver_that_is_only_mounted():
    """GKE mounts it at /usr/local/nvidia, and leaves the linker's cache alone. An empty entry would mean "."."""
    lines = (ROOT / "deploy/Dockerfile").read_text().splitlines()
    env = dict(pair.split("=") for line in lines if line.startswith("ENV ") for pair in line.split()[1:])
    assert env["LD_LIBRARY_PATH"].split(":") == ["/usr/local/nvidia/lib64"]
