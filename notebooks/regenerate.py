"""Reruns notebooks on a GPU, and stores their outputs and recordings.

    python notebooks/regenerate.py [NOTEBOOK ...]

A notebook writes only its own files, so each can have a process of its own.
"""

import ast
import gzip
import re
import sys
import tempfile
from pathlib import Path

import nbformat
import recordings
import torch
from nbclient import NotebookClient

HERE = Path(__file__).resolve().parent
SAVE_RECORDINGS = """
import recordings
for name, recorded in recordings.made_here.items():
    recorded.save(recordings.FOLDER / f"{name}.json.gz")
"""
WIDGET = "application/vnd.jupyter.widget-view+json"


def without_local_paths(text: str) -> str:
    text = re.sub(r"/[\w./-]*/(site|dist)-packages/", "", text)
    text = re.sub(rf"{re.escape(tempfile.gettempdir())}/[\w.-]+/", "", text)
    return text.replace(f"{HERE.parent}/", "")


def scrub_recording(path: Path) -> None:
    text = gzip.decompress(path.read_bytes()).decode()
    path.write_bytes(gzip.compress(without_local_paths(text).encode(), mtime=0))


def stored(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Without warnings, the live explorer, ended progress lines, and SVG, which GitHub mangles."""
    for data in (output.get("data", {}) for output in outputs):
        if WIDGET in data:
            data.clear()
        data.pop("image/svg+xml", None)
        if "data:image/svg+xml" in data.get("text/html", ""):
            del data["text/html"]
    return [output for output in outputs if output.get("name") != "stderr" and output.get("data") != {}]


def recordings_of(notebook: nbformat.NotebookNode) -> dict[str, list[str]]:
    """The name of each recording, and the cells that have run when it is made."""
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    return {
        name: cells[: at + 1]
        for at, cell in enumerate(cells)
        for name in re.findall(r"on_gpu\((\w+)\)", cell)
    }


def store_code(name: str, cells: list[str]) -> None:
    code = "\n\n".join(map(ast.unparse, recordings.code_behind(name, cells)))
    (recordings.FOLDER / f"{name}.txt").write_text(code + "\n", encoding="utf-8")


def regenerate(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(SAVE_RECORDINGS))
    NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": HERE}}).execute()
    notebook.cells.pop()
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = stored(cell.outputs)
    path.write_text(without_local_paths(nbformat.writes(notebook)) + "\n", encoding="utf-8")
    for name, cells in recordings_of(notebook).items():
        scrub_recording(recordings.FOLDER / f"{name}.json.gz")
        store_code(name, cells)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("Stored outputs come from a GPU, and there is none here.")
    for chosen in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(HERE.glob("*.ipynb")):
        regenerate(chosen)
