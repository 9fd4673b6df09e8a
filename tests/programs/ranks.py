"""Starts programs on several local ranks."""

import os
import subprocess
import sys
from pathlib import Path

import torch


def torchrun(ranks):
    """Python's arguments that start what follows them on so many local ranks."""
    return [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]


def on_two_ranks(program, folder, *args):
    """What each rank saved in `folder`."""
    subprocess.run(
        [sys.executable, *torchrun(2), "-m", f"programs.{program}", folder, *args],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "XDG_CACHE_HOME": str(folder)},
        check=True,
        timeout=300,
    )
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
