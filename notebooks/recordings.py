"""Lets a notebook run without a GPU: what needs one opens a run that was recorded on one."""

from collections.abc import Callable
from pathlib import Path

import torch

import jointscope as js

FOLDER = Path(__file__).with_name("recorded")
made_here: dict[str, js.Run] = {}


def on_gpu(record: Callable[[], js.Run]) -> js.Run:
    if torch.cuda.is_available():
        made_here[record.__name__] = record()
        return made_here[record.__name__]
    run = js.load(FOLDER / f"{record.__name__}.json.gz")
    print(f"There is no GPU here, so this is a run recorded on {run.device}.")
    return run
