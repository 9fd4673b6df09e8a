"""Without a GPU, a recording stands in for a cell only as long as nobody edits that cell."""

import json
from pathlib import Path

import nbformat
import pytest
import recordings
import regenerate
import torch
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = {path.name[:2]: nbformat.read(path, 4) for path in sorted(FOLDER.glob("*.ipynb"))}
CELLS = {name: cells for each in NOTEBOOKS.values() for name, cells in regenerate.recordings_of(each).items()}


@pytest.mark.parametrize("name", CELLS)
def test_a_recording_is_of_the_code_that_its_notebook_has(name):
    assert recordings.edits(name, CELLS[name]) == []


@pytest.mark.parametrize(
    ("name", "old", "new", "edited"),
    [
        ("healthy", "range(10)", "range(11)", ["healthy"]),
        ("moving", ".tanh()", ".sin()", ["loss_of"]),
        ("rms_norm", "1e-6", "1e-5", ["rms_forward"]),
        ("rms_norm", "rows = 256", "rows = 512", ["rows"]),
        ("healthy", "def loss_of", "torch.a.b = 1\ndef loss_of", ["torch.a.b = 1"]),
        ("healthy", "def healthy():", "def healthy(  ):  # mine", []),
        ("healthy", "tree.show()", "tree.show(3)", []),
        ("healthy", "def loss_of", "w = run = 5\n%time 1\ndef loss_of", []),
        ("accumulating", "range(40)", "range(4)", []),
    ],
)
def test_an_edit_counts_if_the_recording_depends_on_it(name, old, new, edited):
    assert old in "".join(CELLS[name])
    assert recordings.edits(name, [cell.replace(old, new) for cell in CELLS[name]]) == edited


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, every edit runs")
def test_a_notebook_says_that_an_edit_did_not_run_until_it_is_undone():
    first, cell = CELLS["healthy"]
    sources = [first, cell, first.replace(".tanh()", ".sin()"), "not (python", cell, first, cell]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": FOLDER}}).execute()
    before, edited, undone = (notebook.cells[at].outputs[0] for at in (1, 4, 6))
    assert before.text == undone.text
    assert before.text.startswith("There is no GPU here")
    assert (edited.name, edited.text.partition(",")[0]) == ("stderr", "Your edit to loss_of did not run")


def test_a_notebook_is_regenerated_alone_with_pictures_as_png(tmp_path):
    cell = (
        "import jointscope as js\nrun = js.load('recorded/healthy.json.gz')\n"
        "run.memory.show()\nrun.cudagraphs.show()\ndisplay({}, raw=True, display_id=True)\nrun"
    )
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)]), path := tmp_path / "a.ipynb"
    )
    written = {each: each.stat().st_mtime_ns for each in recordings.FOLDER.iterdir()}
    regenerate.regenerate(path)
    outputs = json.loads(path.read_text())["cells"][0]["outputs"]
    assert [sorted(set(each["data"]) - {"text/plain"}) for each in outputs] == [
        ["image/png"],
        ["image/png", "text/html"],
        ["text/html"],
    ]
    assert written == {each: each.stat().st_mtime_ns for each in recordings.FOLDER.iterdir()}
