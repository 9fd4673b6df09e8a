"""Reruns the notebooks on a GPU, and stores their outputs and recordings: python notebooks/regenerate.py"""

import gzip
import re
import sys
import tempfile
from pathlib import Path

import nbformat
import torch
from nbclient import NotebookClient

HERE = Path(__file__).resolve().parent
SAVE_RECORDINGS = """
import recordings
for name, recorded in recordings.made_here.items():
    recorded.save(recordings.FOLDER / f"{name}.json.gz")
"""
# GitHub mangles SVG, and a widget without its kernel hides the picture beside it.
UNSTORED = ("image/svg+xml", "application/vnd.jupyter.widget-view+json")


def without_local_paths(text: str) -> str:
    text = re.sub(r"/[\w./-]*/(site|dist)-packages/", "", text)
    text = re.sub(rf"{re.escape(tempfile.gettempdir())}/[\w.-]+/", "", text)
    return text.replace(f"{HERE.parent}/", "")


def scrub_recording(path: Path) -> None:
    text = gzip.decompress(path.read_bytes()).decode()
    path.write_bytes(gzip.compress(without_local_paths(text).encode(), mtime=0))


def is_worth_storing(output: nbformat.NotebookNode) -> bool:
    """The explorer and progress bars are nothing but widgets."""
    return output.get("name") != "stderr" and set(output.get("data", ())) != {"text/plain", UNSTORED[1]}


def regenerate(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(SAVE_RECORDINGS))
    NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": HERE}}).execute()
    notebook.cells.pop()
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if is_worth_storing(output)]
            for output in cell.outputs:
                for kind in UNSTORED:
                    output.get("data", {}).pop(kind, None)
    path.write_text(without_local_paths(nbformat.writes(notebook)) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("Stored outputs come from a GPU, and there is none here.")
    (HERE / "recorded").mkdir(exist_ok=True)
    for chosen in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(HERE.glob("*.ipynb")):
        regenerate(chosen)
    for recording in (HERE / "recorded").glob("*.json.gz"):
        scrub_recording(recording)
