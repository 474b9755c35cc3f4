import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


def copy_source(folder):
    """What a Docker build sees: the checkout with its links, and without whatever else has gathered in it."""
    folder.mkdir()
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder
