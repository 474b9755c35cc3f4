"""Write the stubs of every .proto file here. They are committed, since Ray uploads no ignored file."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent

# protoc makes a stub refuse any library older than itself. Ours use nothing newer than the versions that
# pyproject.toml asks for, and users share an environment with other packages, so the checks are cut.
VERSION_CHECKS = (
    r"from google\.protobuf import runtime_version as _runtime_version\n",
    r"_runtime_version\.ValidateProtobufRuntimeVersion\(.*?\n\)\n",
    r"GRPC_GENERATED_VERSION = .*?\n    \)\n",
)


def stubs() -> dict[Path, str]:
    """What each stub should hold, by its path."""
    sources = [f"vattn/protos/{source.relative_to(FOLDER)}" for source in sorted(FOLDER.rglob("*.proto"))]
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-Ivattn/protos={FOLDER}", *outputs, *sources]
        subprocess.run(command, check=True)
        root = Path(out, "vattn", "protos")
        return {
            FOLDER / stub.relative_to(root): re.sub("|".join(VERSION_CHECKS), "", stub.read_text(), flags=re.DOTALL)
            for stub in root.rglob("*_pb2*")
        }


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)
