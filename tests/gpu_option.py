"""The --gpu option. A plugin, not part of conftest.py, so that it also applies to notebooks alone."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail, rather than skip, what needs a GPU")


def pytest_runtest_setup(item):
    is_marked = item.get_closest_marker("gpu")
    # Without a GPU, a notebook falls back on its recordings.
    if (is_marked or item.path.suffix == ".ipynb") and not torch.cuda.is_available():
        if item.config.getoption("--gpu"):
            pytest.fail("needs a GPU")
        if is_marked:
            pytest.skip("needs a GPU")
