"""Starts one of these programs on two gloo ranks."""

import os
import subprocess
import sys
from pathlib import Path

import torch


def on_two_ranks(program, folder, *args):
    """What each rank saved in `folder`."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run(
        [sys.executable, *launcher, "-m", f"programs.{program}", folder, *args],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "XDG_CACHE_HOME": str(folder)},
        check=True,
        timeout=300,
    )
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
