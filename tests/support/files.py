"""Things outside the tests that some of them need."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def program(name):
    """The program's path. Without it the test is skipped, except in CI."""
    path = shutil.which(name, path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def public_trace(name):
    path = Path(os.environ.get("PHASEWISE_TRACES", ROOT.parent / "shared/data/traces")) / name
    if not path.exists():
        pytest.skip(f"set PHASEWISE_TRACES to a folder that has {name}")
    return path
