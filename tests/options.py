"""Options that choose tests. A plugin, not part of conftest.py, so that they also apply to notebooks."""

import gc
import os
import random
import shutil
import zlib
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail, rather than skip, what needs a GPU")
    parser.addoption(
        "--full", action="store_true", help="also run the slowest tests and every random program"
    )
    parser.addoption("--third", action="store_true", help="run test_patches.py, and a third of the rest")


def pytest_load_initial_conftests(args):
    """Through the environment, these also reach the workers and the notebooks' kernels."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers use the cores
    if "--full" not in args and shutil.which("g++"):
        # Inductor's C++ builds in half the time when it is neither vectorized nor optimized.
        os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
        os.environ.setdefault("CXX", str(Path(__file__).with_name("g++-O0")))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks the millions of objects that the imports made


def share(cases, count):
    """`cases` as parameters: always the same `count` of them, and the others only under --full."""
    chosen = random.Random(0).sample(range(len(cases)), count)
    return [
        case
        if at in chosen
        else pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.full)
        for at, case in enumerate(cases)
    ]


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=list(filter(_is_only_for_full, items)))
        items[:] = [item for item in items if not _is_only_for_full(item)]


def _is_only_for_full(item):
    """Inductor's C++ is slow. So of the passes' tests that also run under aot_eager, a fixed third use it."""
    is_twin = hasattr(item, "callspec") and item.callspec.params.get("backend") == "inductor"
    is_slow = is_twin and item.path.parent.name in ("passes", "runtime") and not torch.cuda.is_available()
    is_thinned = is_slow or (item.config.getoption("--third") and item.path.name != "test_patches.py")
    return bool(item.get_closest_marker("full") or (is_thinned and zlib.crc32(item.name.encode()) % 3))


def pytest_runtest_setup(item):
    is_marked = item.get_closest_marker("gpu")
    # Without a GPU, a notebook falls back on its recordings.
    if (is_marked or item.path.suffix == ".ipynb") and not torch.cuda.is_available():
        if item.config.getoption("--gpu"):
            pytest.fail("needs a GPU")
        if is_marked:
            pytest.skip("needs a GPU")
