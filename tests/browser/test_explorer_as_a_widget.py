"""How the explorer shares a real JupyterLab's keys and theme, and what it does without a kernel."""

import nbformat
import pytest

from browsing import command, jupyterlab, run_all, tab, visit
from exploring import ROOT, press_button

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect
KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("widget")
    sample = str(ROOT / "tests/samples/version-4.json.gz")
    sources = (f"import jointscope as js\njs.load({sample!r})", "pass")
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=KERNEL), folder / "one.ipynb")
    with jupyterlab(folder) as address, visit(browser, address("one.ipynb")) as page:
        run_all(page)
        yield page


@pytest.fixture
def explorer(lab):
    return lab.locator(".explorer:not([aria-busy])")


def test_ctrl_s_saves(lab, explorer):
    tab(explorer, "Graphs")
    for control in (explorer.locator(".canvas"), explorer.get_by_label("Search")):
        lab.evaluate("jupyterapp.shell.currentWidget.context.model.dirty = true")
        control.click(position={"x": 3, "y": 3})
        lab.keyboard.press("Control+s")
        lab.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")


def test_editing_keys_stay_in_the_search_box(lab, explorer):
    tab(explorer, "Graphs")
    explorer.get_by_label("Search").press_sequentially("addx")
    lab.keyboard.press("Control+a")
    lab.keyboard.type("m")
    expect(explorer.get_by_label("Search")).to_have_value("m")
    lab.keyboard.press("Control+z")
    expect(explorer.get_by_label("Search")).to_have_value("addx")


@pytest.mark.parametrize("control", [".canvas", '[role="tab"]', "input"])
def test_shift_enter_runs_the_cell(lab, explorer, control):
    tab(explorer, "Graphs")
    explorer.locator(control).first.click(position={"x": 3, "y": 3})
    explorer.evaluate("root => root.classList.add('earlier')")
    lab.keyboard.press("Shift+Enter")
    expect(lab.locator(".explorer:not([aria-busy], .earlier)")).to_have_count(1)


def test_after_the_theme_button_it_follows_jupyterlab_again(lab, explorer):
    explorer.get_by_label("Light or dark").click()
    expect(explorer).to_have_css("color-scheme", "dark")
    for theme, is_light in (("Dark", "false"), ("Light", "true")):
        command(lab, "apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(lab.locator("body")).to_have_attribute("data-jp-theme-light", is_light)
        expect(explorer).to_have_css("color-scheme", theme.lower())


def test_its_own_back_button_the_stepper_and_the_slider_need_no_kernel(lab, explorer):
    address = lab.url
    lab.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    tab(explorer, "Functions")
    press_button(explorer, "4. backward")
    expect(explorer.locator(".page")).to_contain_text("traced backward")
    tab(explorer, "CUDA graphs")
    explorer.get_by_label("Step", exact=True).fill("1")
    tab(explorer, "Graphs")
    press_button(explorer, "Go back")
    expect(explorer.locator("output")).to_contain_text("1 of")
    press_button(explorer, "Go back")
    expect(explorer.locator(".page")).to_contain_text("traced backward")
    press_button(explorer, "Go forward")
    expect(explorer.get_by_role("tab", selected=True)).to_have_text("CUDA graphs")
    assert lab.url == address
