"""The cell magic and the progress line, in a real kernel."""

import re
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

import jointscope as js
from jointscope.view.explorer import widget

WIDGET = "application/vnd.jupyter.widget-view+json"
CELLS = {
    "start": "import time, torch, jointscope as js\nrun, how = 'mine', {'backend': 'aot_eager'}\n"
    "x = torch.ones(3, requires_grad=True)",
    "plain": "%%jointscope\nf = lambda x: (\nx.sin())\ny = torch.compile(f, **how)(x)\ny.numel()",
    "after": "print(run, y.shape, _.regions[0].joint.node('sin').source)",
    "fails": "%%jointscope kept\ntorch.compile(lambda x: x.cos(), backend='aot_eager')(x)\n1 / 0",
    "kept": "print(len(kept.regions))",
    "empty": "%%jointscope empty\nx.sin();",
    "blamed": "print(empty.findings[0].code, empty.findings[0].source, empty.findings[0].source.text)",
    "misnamed": "%%jointscope two words\nx",
    "long": "js.capture(f, (x,), backend='aot_eager', loss=lambda y: time.sleep(4.5) or y.sum());",
}


class Client(NotebookClient):
    updates = ()

    def process_message(self, message, *rest):
        if message["msg_type"] == "update_display_data":
            self.updates += (message["content"],)
        return super().process_message(message, *rest)


@pytest.fixture(scope="module")
def outputs():
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    client = Client(notebook, allow_errors=True)
    client.execute()
    found = {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}
    return found | {"updates": client.updates}


def texts(outputs):
    return "\n".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in outputs)


def test_the_magic_shows_the_cells_value_and_then_its_run(outputs):
    value, explorer, still = [each.data for each in outputs["plain"] if "data" in each]
    assert value["text/plain"] == "3"
    assert WIDGET in explorer
    assert still["text/plain"].startswith("1 region, 0 findings")
    assert texts(outputs["after"]) == "mine torch.Size([3]) In[2]:3\n"


def test_a_cell_that_raises_keeps_its_run(outputs):
    assert outputs["fails"][-1].ename == "ZeroDivisionError"
    assert "1 region" in texts(outputs["fails"])
    assert texts(outputs["kept"]) == "1\n"
    assert "a name for the run" in texts(outputs["misnamed"])


def test_a_cell_that_compiles_nothing_is_blamed_itself(outputs):
    assert texts(outputs["blamed"]) == "nothing-compiled In[6]:1 %%jointscope empty\n"


def test_a_long_capture_says_what_it_is_doing_and_leaves_nothing_behind(outputs):
    assert re.search(r"jointscope: lambda at In\[\d+\]:\d+: running the step", texts(outputs["updates"]))
    assert [each.data for each in outputs["long"] if "data" in each] == [{}]


def test_running_a_cell_again_closes_its_earlier_explorers(monkeypatch):
    run, shown = js.load(Path(__file__).parents[1] / "samples/version-4.json.gz"), []
    monkeypatch.setattr(widget, "display", lambda first, **options: shown.append(first))
    for cell, execution in ("a1", "a1", "b2", "a3"):
        request = {"metadata": {"cellId": cell}, "header": {"msg_id": execution}}
        monkeypatch.setattr(
            widget, "get_ipython", lambda request=request: SimpleNamespace(parent_header=request)
        )
        run._ipython_display_()
    assert [each.comm is None for each in shown[::2]] == [True, True, False, False]
