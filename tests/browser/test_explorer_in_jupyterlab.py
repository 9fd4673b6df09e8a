"""The tour in a real JupyterLab, and the same walk through the files that it exports."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest

from browsing import box, command, row, run_all, tab, visit

pytestmark = [pytest.mark.browser, pytest.mark.full]
expect = pytest.importorskip("playwright.sync_api").expect
HOSTILE = "</script><img src=x onerror=alert(1)>"
OWN_CELL = f"""%%jointscope mine
model = torch.nn.ModuleDict({{{HOSTILE!r}: torch.nn.Linear(4, 4)}})
step = torch.compile(lambda x: model[{HOSTILE!r}](x).sin().cos(), backend="aot_eager")
step(torch.ones(2, 4)).sum().backward()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The tour without outputs, with a cell that exports each explorer, and one more explorer at the end."""
    copy = shutil.copytree(
        Path(__file__).parents[2] / "notebooks", tmp_path_factory.mktemp("lab") / "notebooks"
    )
    tour, new = nbformat.read(copy / "00_tour.ipynb", 4), nbformat.v4.new_code_cell
    cells, names = [], iter(("gpt2", "break"))
    for cell in tour.cells:
        cells += [new(cell.source)] if cell.cell_type == "code" else []
        cells += [new(f"run.to_html('{next(names)}.html')")] if cell.source.endswith("\nrun") else []
    tour.cells = [*cells, new(OWN_CELL), new("mine.to_html('hostile.html')")]
    nbformat.write(tour, copy / "00_tour.ipynb")
    return copy


@pytest.fixture(scope="module")
def lab(browser, address):
    with visit(browser, address("00_tour.ipynb")) as page:
        run_all(page)
        assert "Traceback" not in page.locator(".jp-Notebook").inner_text()
        expect(page.locator(".explorer:not([aria-busy])")).to_have_count(3)
        yield page


@pytest.fixture(params=["live", "exported"])
def explorer(request, browser, lab, folder):
    name = request.function.__name__.rpartition("_")[2]
    if request.param == "live":
        yield lab.locator(".explorer").nth(("gpt2", "break", "hostile").index(name))
    else:
        with visit(browser, (folder / f"{name}.html").as_uri()) as page:
            yield page.locator(".explorer:not([aria-busy])")


def test_a_walk_through_gpt2(explorer):
    expect(explorer.get_by_role("tabpanel")).to_contain_text("peaks at")
    tab(explorer, "Graphs")
    explorer.get_by_role("button", name="Fit all").click()
    if (blocks := box(explorer, "identical")).count():  # a GPU gets twelve
        blocks.click()
    expect(box(explorer, "▸ act")).to_have_count(0)
    box(explorer, "▸ mlp").click()
    expect(box(explorer, "▸ act")).to_be_visible()

    explorer.get_by_label("Search").press_sequentially("tanh")
    explorer.get_by_label("Search").press("Enter")
    expect(explorer.locator(".node.selected")).to_contain_text("tanh")
    expect(row(explorer, "source")).to_contain_text(re.compile(r"activations\.py:\d+.*torch\.tanh"))
    expect(row(explorer, "module")).to_have_text("h.0.mlp.act")

    row(explorer, "backward partner").get_by_role("button").first.click()
    expect(row(explorer, "forward partner")).to_have_text("tanh")
    box(explorer, re.compile("^recomputed tanh")).dispatch_event("click")
    kernel = row(explorer, "Inductor kernel").locator("div").first
    name = kernel.get_attribute("title")
    kernel.get_by_role("button").click()
    expect(explorer.locator("mark")).to_contain_text(f"{name} = async_compile")


def test_a_finding_leads_to_its_node_before_the_break(explorer):
    expect(explorer.get_by_role("tabpanel")).to_contain_text("Square, a Function that Dynamo did not capture")
    explorer.locator(".finding").get_by_role("button", name="node").click()
    expect(explorer.get_by_role("tab", selected=True)).to_have_text("Graphs")
    expect(row(explorer, "source")).to_contain_text("Square.apply(x.sin())")


def test_a_name_stays_text_even_if_it_is_hostile(explorer):
    tab(explorer, "Saved tensors")
    explorer.locator("tr", has_text="addmm").filter(has_text=HOSTILE).get_by_role("button").first.click()
    expect(row(explorer, "module")).to_contain_text(HOSTILE)
    expect(row(explorer, "source")).to_contain_text(re.compile(r":3 in <lambda>"))
    assert explorer.page.locator('img[src="x"]').count() == 0


def test_keys_in_the_explorer_are_no_commands_to_the_notebook(lab):
    cells, explorer = lab.locator(".jp-Cell").count(), lab.locator(".explorer").last
    tab(explorer, "Graphs")
    explorer.locator(".canvas").click(position={"x": 3, "y": 3})
    for key in ("Escape", "ArrowDown", "a", "x", "d", "d", "b", "b", "ArrowDown"):
        lab.keyboard.press(key)
    expect(explorer.locator(".canvas")).to_be_focused()
    assert lab.locator(".jp-Cell").count() == cells


def test_it_follows_the_notebooks_theme(lab):
    expect(lab.locator(".explorer.dark")).to_have_count(0)
    command(lab, "apputils:change-theme", theme="JupyterLab Dark")
    expect(lab.locator(".explorer.dark")).to_have_count(3)
