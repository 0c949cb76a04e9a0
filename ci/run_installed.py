"""Run pytest on the installed package, in a folder with the tests and without the source.

Usage: python ci/run_installed.py [PYTEST ARGUMENTS]
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import engine

PROJECT = Path(__file__).absolute().parents[1]


def main() -> int:
    if Path(engine.__file__).is_relative_to(PROJECT / "engine"):
        sys.exit("engine comes from the checkout, not from an installed copy.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in "tests", "benchmarks":
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(PROJECT / name, Path(folder, name), ignore=caches)
        shutil.copy(PROJECT / "pyproject.toml", folder)
        with contextlib.chdir(folder):
            return pytest.main(["--quiet", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
