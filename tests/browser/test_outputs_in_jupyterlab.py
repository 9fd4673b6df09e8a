"""Every kind of output in a real JupyterLab: live, and after saving, restarting the kernel and reloading."""

import json
import shutil
from pathlib import Path

import nbformat
import pytest

from browsing import command, run_all, visit

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect
CELLS = {
    "start": "import time, torch, jointscope as js\n"
    "norm, loop, llama, towers = (js.load(f'{name}.json.gz') for name in NAMES)",
    "explorer": "norm",
    "the same explorer": "norm",
    "stepper": "norm.functions[0].show()",
    "tree": "loop.cudagraphs.show()",
    "graph": "llama.regions[0].joint.within('model.model.layers.0.mlp').show('saved')",
    "folded graph": "llama.regions[0].joint.show('module')",
    "memory": "towers.memory.show()",
    "lanes": "towers.streams.show()",
    "profile": "llama.profile.show()",
    "comparison": "js.compare({'towers': towers, 'norm': norm})",
    "table": "norm.regions[0].saved_table()",
    "card": "norm.functions[0].kernels[0]",
    "diff": "js.diff(norm, towers)",
    "sweep": "x = torch.ones(3, requires_grad=True)\n"
    "js.sweep(torch.sin, (x,), budgets=1.0, peaks=[], backend='aot_eager')",
    "progress": "js.capture(torch.sin, (x,), backend='eager', loss=lambda y: time.sleep(3.2) or y.sum());",
}
NAMES = ("rms_norm", "two_parameters", "llama_mended", "towers")
PICTURES = ("tree", "graph", "folded graph", "memory", "lanes", "profile", "comparison", "sweep")


def output(page, name):
    return page.locator(".jp-CodeCell").nth(list(CELLS).index(name)).locator(".jp-OutputArea")


def run_cell(page, name):
    page.evaluate(
        "at => jupyterapp.shell.currentWidget.content.activeCellIndex = at", list(CELLS).index(name)
    )
    command(page, "notebook:run-cell")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("outputs")
    for name in NAMES:
        shutil.copy(Path(__file__).parents[2] / f"notebooks/recorded/{name}.json.gz", made)
    cells = [nbformat.v4.new_code_cell(source.replace("NAMES", repr(NAMES))) for source in CELLS.values()]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), made / "all.ipynb")
    return made


@pytest.fixture(scope="module")
def lab(browser, address):
    with visit(browser, address("all.ipynb")) as page:
        run_all(page)
        assert "Traceback" not in page.locator(".jp-Notebook").inner_text()
        yield page


@pytest.fixture(scope="module", params=["live", "reloaded"])
def page(request, lab):
    if request.param == "reloaded":
        command(lab, "docmanager:save")
        lab.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.restart()")
        lab.reload()
        # The widget manager says this only once it has asked the new kernel.
        expect(output(lab, "explorer")).to_contain_text("model not found")
    return lab


def assert_pictures_fit(page):
    for name in PICTURES:
        expect(picture := output(page, name).locator("img").first).to_be_visible()
        assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
        inner, outer = picture.bounding_box(), output(page, name).bounding_box()
        assert inner["x"] + inner["width"] <= outer["x"] + outer["width"], name


def test_every_output_shows_and_no_error_does(page):
    assert_pictures_fit(page)
    for name, text in {"table": "saves", "card": "registers", "diff": "differ", "stepper": "RMSNorm"}.items():
        expect(output(page, name)).to_contain_text(text, use_inner_text=True)
    expect(output(page, "explorer").locator(".explorer, img").filter(visible=True)).to_have_count(1)
    assert output(page, "progress").inner_text().strip() == ""
    assert "Error displaying" not in page.locator(".jp-Notebook").inner_text()


def test_a_click_shows_a_wide_picture_at_its_full_size(page):
    picture = output(page, "graph").locator("img")
    widths = []
    for _ in range(3):
        widths.append(picture.bounding_box()["width"])
        picture.dispatch_event("click")
    picture.dispatch_event("click")
    assert (
        widths[0] == widths[2] < widths[1] == pytest.approx(picture.evaluate("it => it.naturalWidth"), abs=1)
    )


def test_a_node_has_a_tooltip_where_it_is_drawn(page):
    """The SVG's own geometry, as the browser computes it, says where each node is."""
    picture = output(page, "graph").locator("img")
    found = picture.evaluate("""async image => {
      const holder = document.body.appendChild(document.createElement('div'));
      holder.innerHTML = await (await fetch(image.src)).text();
      const whole = holder.firstChild.getBoundingClientRect();
      const nodes = [...holder.querySelectorAll('.node a')].map(node => {
        const {x, y, width, height} = node.getBoundingClientRect();
        const at = [(x + width / 2 - whole.x) / whole.width, (y + height / 2 - whole.y) / whole.height];
        return [node.getAttribute('xlink:title'), ...at];
      });
      holder.remove();
      return nodes.filter(([title]) => title.includes(' = ')).map(([title, x, y], at) => {
        image.parentNode.querySelectorAll('[title]')[at].scrollIntoView({block: 'center'});
        const shown = image.getBoundingClientRect();
        const hovered = document.elementFromPoint(shown.x + x * shown.width, shown.y + y * shown.height);
        return [title, hovered?.title];
      });
    }""")
    assert len(found) > 10
    assert not [(drawn, hovered) for drawn, hovered in found if drawn != hovered]
    assert any("modeling_llama.py" in title and "in triton_" in title for title, _ in found)


def test_the_stepper_needs_no_kernel(page):
    stepper = output(page, "stepper")
    heading = stepper.locator("h4").filter(visible=True)
    stepper.get_by_label("class").check()
    for button, title in (
        ("Back", "1. class"),
        ("Next", "2. forward"),
        ("Next", "3. ctx"),
        ("Back", "2. forward"),
    ):
        stepper.get_by_role("button", name=button).click()
        expect(heading).to_contain_text([title])
        expect(heading).to_have_count(1)
        expect(stepper.get_by_label(title[3:])).to_be_checked()
    stepper.get_by_label("saved").click()
    page.keyboard.press("ArrowRight")
    expect(heading).to_contain_text("8. launch")


def test_the_trees_slider_acts_while_it_is_dragged(page):
    tree = output(page, "tree")
    slider, lit = tree.get_by_role("slider"), tree.locator("span[data-steps]").filter(visible=True)
    slider.fill("0")
    expect(lit).to_have_count(0)
    expect(tree.locator("table")).to_contain_text("warm-up", use_inner_text=True)
    start = tree.locator(".jointscope-step").bounding_box()
    slider.hover(position={"x": 4, "y": 6})
    page.mouse.down()
    track = slider.bounding_box()
    page.mouse.move(track["x"] + track["width"], track["y"] + 6, steps=3)
    expect(lit).to_have_count(2)
    assert "warm-up" not in tree.locator("table").inner_text()
    moved = (tree.locator(".jointscope-step").bounding_box()["x"] - start["x"]) / start["width"]
    assert moved == pytest.approx(int(slider.get_attribute("max")), abs=0.05)
    page.mouse.up()


def test_running_one_cell_leaves_anothers_stored_picture_of_the_same_run(page):
    stored = output(page, "the same explorer").locator(".explorer, img").filter(visible=True)
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.status === 'idle'")
    run_cell(page, "start")
    run_cell(page, "explorer")
    expect(output(page, "explorer").locator(".explorer")).to_be_visible()
    expect(output(page, "explorer").locator("img")).to_be_hidden()
    expect(stored).to_have_count(1)


def test_an_untrusted_notebook_shows_every_picture_and_every_page(browser, lab, folder, address):
    command(lab, "docmanager:save")
    stored = json.loads((folder / "all.ipynb").read_text())
    (folder / "untrusted.ipynb").write_text(json.dumps(stored | {"cells": stored["cells"][:-1]}))
    with visit(browser, address("untrusted.ipynb")) as page:
        assert_pictures_fit(page)
        expect(output(page, "explorer").locator("img")).to_be_visible()
        expect(output(page, "tree").get_by_role("row")).to_have_count(3)
        expect(output(page, "stepper").locator("h4").filter(visible=True)).to_have_count(8)
        expect(output(page, "stepper").get_by_role("radio")).to_have_count(0)
        expect(
            output(page, "tree").locator("span[data-steps], span[style*=border]").filter(visible=True)
        ).to_have_count(3)
        assert "display:" not in page.locator(".jp-Notebook").inner_text()
