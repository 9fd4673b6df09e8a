"""A walk through the exported page in Firefox. Playwright drives only its own build, so Marionette does."""

import re
import shutil

import pytest

import jointscope as js
from exploring import ROOT, recorded

pytestmark = [pytest.mark.browser, pytest.mark.full]


class Page:
    def __init__(self, driver, marionette):
        self.driver, self.browser = driver, marionette

    def open(self, run, file):
        run.to_html(file)
        self.browser.navigate(file.as_uri())
        self.find(".explorer:not([aria-busy])")
        self.run('for (const kind of ["error", "unhandledrejection"]) addEventListener(kind, note);')

    def run(self, script, *arguments):
        """`root` is the explorer's shadow root, and `note` keeps an error for `errors`."""
        shared = """const root = document.querySelector("main").shadowRoot;
            const note = (event) => (window.errors ??= []).push(`${event.message ?? event.reason}`);"""
        return self.browser.execute_script(shared + script, arguments, sandbox=None)

    def all(self, selector, text=""):
        script = """return [...root?.querySelectorAll(arguments[0]) ?? []]
            .filter((each) => each.textContent.includes(arguments[1]));"""
        return self.run(script, selector, text)

    def find(self, selector, text=""):
        wait = self.driver.Wait(self.browser, timeout=60)
        return wait.until(lambda _: self.all(selector, text), message=f"no {selector} with {text!r}")[0]

    def turn_to(self, name):
        self.find("[role=tab]", name).click()
        self.find("[role=tab][aria-selected=true]", name)

    def errors(self):
        return self.run("return window.errors ?? [];")


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    driver = pytest.importorskip("marionette_driver")
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("there is no Firefox on the PATH")
    folder = str(tmp_path_factory.mktemp("firefox"))
    # With port 0 it takes a free one, so that it meets no other Firefox.
    browser = driver.marionette.Marionette(
        bin=program, port=0, headless=True, workspace=folder, gecko_log=folder
    )
    try:
        browser.start_session()
        browser.set_window_rect(width=1300, height=900)
        yield Page(driver, browser)
    finally:
        browser.cleanup()


@pytest.fixture
def page(firefox):
    yield firefox
    assert not firefox.errors()


def test_every_tab_draws_and_back_retraces_them(page, tmp_path):
    page.open(js.load(ROOT / "tests/samples/version-4.json.gz"), tmp_path / "run.html")
    marks = {
        "Summary": ".chart path",
        "Graphs": ".canvas .node",
        "Functions": ".page pre",
        "Saved tensors": "tr.jumps",
        "Streams": ".bar",
        "CUDA graphs": "g.active",
    }
    assert [each.text for each in page.all("[role=tab]")] == list(marks)
    for name, mark in marks.items():
        page.turn_to(name)
        assert page.find(mark).rect["width"] > 0
        assert not re.search("undefined|NaN", page.find("[role=tabpanel]").get_property("innerHTML"))
    for name, mark in reversed(list(marks.items())[:-1]):
        page.browser.go_back()
        page.find("[role=tab][aria-selected=true]", name)
        page.find(mark)


def test_a_walk_from_a_function_to_its_code_and_along_the_streams(page, tmp_path):
    keys = page.driver.keys.Keys
    page.open(js.load(recorded("rms_norm")), tmp_path / "rms.html")
    page.turn_to("Functions")
    page.find("button", "Show its backward").click()
    page.find('[data-row="forward partner"] button', "rms_forward").click()
    page.find('[data-row="launched at"] button').click()
    page.find("mark", "rms_forward_0.run(")
    page.find(".listing").send_keys(keys.ESCAPE)
    page.find(".canvas:focus .selected", "rms_forward")
    page.find("input").send_keys("square", keys.ENTER)
    page.find(".node.selected", "pow_1")

    page.open(js.load(recorded("towers")), tmp_path / "towers.html")
    page.turn_to("Streams")
    page.find('[aria-label="Zoom"]').send_keys(keys.TAB)
    page.find(".bar:focus").send_keys(keys.ARROW_DOWN, keys.ENTER)
    page.find('[data-row="stream"]', "auto")


def test_the_step_tab_paints_its_timeline_and_leads_to_a_node(page, tmp_path):
    page.open(js.load(recorded("llama_mended")), tmp_path / "llama.html")
    page.turn_to("Step")
    painted = """const canvas = root.querySelector("canvas"), { width, height } = canvas;
        const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
        return data.filter((value, at) => at % 4 === 3 && value).length / (width * height);"""
    assert page.run(painted) > 0.3
    page.find('[data-module="model.lm_head"] button', "lm_head").click()
    page.find('[data-row="nodes in the graph"] button').click()
    page.find(".canvas .node.selected")
    page.find('[data-row="module"]', "lm_head")
