"""Links, history, search, keys and legibility in the exported explorer."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import jointscope as js
from browsing import box, row, tab
from exploring import ROOT, press_button, recorded, select
from jointscope.model import runfile
from jointscope.model.records import Source
from profiles import PROFILE, run_of

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect
SAMPLE = ROOT / "tests/samples/version-4.json.gz"  # has every tab but Step, and several regions
SMALLEST_TEXT = """svg => Math.min(...[...svg.querySelectorAll("text")].map(
    text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a))"""


class TanhGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.8 * x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 16), TanhGELU(), nn.Linear(16, 8)

    def forward(self, x):
        scores = x + torch.arange(8)
        return self.down(self.act(self.up(scores.softmax(-1))))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer())

    def forward(self, x, labels):
        logits = self.layers(x)
        torch._dynamo.graph_break()
        return nn.functional.cross_entropy(logits, labels)


@pytest.fixture(scope="module")
def classifier():
    return js.capture(Classifier(), (torch.ones(4, 8), torch.arange(4)))


def graphs_of(explore, run, **options):
    tab(explorer := explore(run, **options), "Graphs")
    return explorer


def heading(explorer):
    return explorer.locator(".panel h3").first


def is_inside(inner, outer):
    a, b = inner.bounding_box(), outer.bounding_box()
    sides = (("x", "width"), ("y", "height"))
    return all(b[at] - 1 <= a[at] and a[at] + a[size] <= b[at] + b[size] + 1 for at, size in sides)


def test_each_matmul_leads_to_the_call_that_reads_its_weight(explore, classifier):
    explorer, forward = graphs_of(explore, classifier), classifier.regions[0].forward
    products = [node for node in forward.nodes if node.op == "aten.addmm.default"]
    assert len(products) == 4
    for node in products:
        (weight,) = (each.name for each in forward.nodes if each.label == f"{node.module}.weight")
        select(explorer, node.name)
        row(explorer, "Inductor kernel").get_by_role("button", name="addmm").click()
        expect(explorer.locator("mark")).to_have_text(re.compile(rf"addmm\(.*\b{weight}\b"))


def test_a_generated_kernel_leads_to_its_definition_and_its_launch_and_escape_leads_back(explore, classifier):
    explorer = graphs_of(explore, classifier)
    select(explorer, "tanh_1")
    kernel = row(explorer, "Inductor kernel").locator("div").first
    name = kernel.get_attribute("title")
    kernel.get_by_role("button").click()
    expect(explorer.locator("mark")).to_contain_text(f"{name} = async_compile")
    row(explorer, "launched at").get_by_role("button").first.click()
    expect(explorer.locator("mark")).to_contain_text(f"{name}(")
    explorer.page.keyboard.press("Escape")
    expect(explorer.locator(".listing")).to_be_hidden()
    expect(explorer.locator(".canvas")).to_be_focused()
    expect(explorer.locator(".node.selected")).to_contain_text("tanh_1")


def test_a_run_without_launch_lines_marks_every_candidate_and_says_so(explore, classifier):
    record = classifier._current()
    forward = record.regions[0].forward
    older = replace(forward, nodes=tuple(replace(node, kernel_lines=()) for node in forward.nodes))
    record = replace(record, regions=(replace(record.regions[0], forward=older),))
    explorer = graphs_of(explore, js.Run(lambda: record))
    select(explorer, "addmm_2")
    press_button(explorer, "one of 4 lines; this run does not say which")
    expect(explorer.locator("mark")).to_have_count(4)


@pytest.mark.parametrize(("phase", "other"), [("forward", "backward"), ("backward", "forward")])
def test_a_function_leads_to_its_kernel_and_that_to_its_partner(explore, phase, other):
    explorer = explore("rms_norm")
    tab(explorer, "Functions")
    press_button(explorer, f"Show its {phase} in the graph")
    expect(heading(explorer)).to_have_text(f"rms_{phase}")
    expect(row(explorer, f"{other} partner").get_by_role("button", name=f"rms_{other}")).to_have_count(1)


def test_a_race_shows_on_both_nodes_and_under_a_selection(explore):
    joint = runfile.read(recorded("fan_out")).regions[0].joint
    ops = {node.name for node in joint.nodes if node.computes}
    races = [(node.name, other) for node in joint.nodes for other in node.races_with if other in ops]
    assert races
    explorer = graphs_of(explore, "fan_out", color_scheme="dark")
    for later, earlier in races:
        select(explorer, earlier)
        expect(row(explorer, "races with").get_by_role("button", name=later, exact=True)).to_be_visible()
    red = explorer.locator(".edge.race").first.evaluate("edge => getComputedStyle(edge).stroke")
    expect(explorer.locator(".node.selected > .body")).to_have_css("stroke", red)
    # The ring has the colour of text, which no node is filled with.
    ink = explorer.evaluate("root => getComputedStyle(root).color")
    expect(explorer.locator(".node.selected > .ring")).to_have_css("stroke", ink)


@pytest.mark.parametrize(
    ("words", "module", "line", "why"),
    [
        ("softmax", "layers.0", "scores.softmax", "from your call of softmax"),
        ("gelu", "layers.0.act", "torch.tanh", "in class TanhGELU"),
        ("linear 1.down", "layers.1.down", "self.down", "call of linear; in module layers.1.down"),
        ("cross_entropy", "Classifier", "cross_entropy", "from your call of cross_entropy"),
    ],
)
def test_search_goes_first_to_what_was_written_in_any_region(explore, classifier, words, module, line, why):
    explorer = graphs_of(explore, classifier)
    select(explorer, words)
    expect(row(explorer, "module")).to_have_text(module)
    expect(row(explorer, "source")).to_contain_text(line)
    expect(explorer.locator(".hits li").first).to_contain_text(why)


def test_enter_visits_the_hits_of_all_regions_once_each(explore, classifier):
    explorer = graphs_of(explore, classifier)
    select(explorer, "amax")
    expect(explorer.locator(".panel")).to_contain_text("3 nodes found in 2 regions")
    visited = set()
    for _ in range(3):
        visited.add(row(explorer, "module").inner_text())
        explorer.get_by_label("Search").press("Enter")
    assert visited == {"layers.0", "layers.1", "Classifier"}


def test_back_and_forward_retrace_the_jumps_and_an_address_reopens_one(explore, classifier):
    explorer = explore(classifier)
    page = explorer.page
    tab(explorer, "Saved tensors")
    explorer.get_by_label("Filter").fill("layers.1.up")
    press_button(explorer, "tensor")
    rows = explorer.locator("tbody").inner_text()
    press_button(explorer, "addmm_2")
    row(explorer, "Inductor kernel").get_by_role("button").click()
    marked = explorer.locator("mark").inner_text()
    address = page.url

    page.go_back()
    expect(explorer.locator(".node.selected")).to_be_visible()
    page.go_back()
    expect(explorer.get_by_label("Filter")).to_have_value("layers.1.up")
    assert explorer.locator("tbody").inner_text() == rows
    page.go_back()
    expect(explorer.get_by_role("tab", selected=True)).to_have_text("Summary")
    for _ in range(2):
        page.go_forward()
    expect(heading(explorer)).to_have_text("addmm_2")

    colleagues = explore(classifier, address.partition("#")[2])
    expect(colleagues.locator("mark")).to_have_text(marked)
    expect(heading(colleagues)).to_have_text("addmm_2")


def test_each_tab_is_as_it_was_left(explore):
    explorer = explore(js.load(SAMPLE))
    tab(explorer, "Functions")
    press_button(explorer, "3. ctx")
    tab(explorer, "CUDA graphs")
    explorer.get_by_label("Step", exact=True).fill("1")
    explorer.locator("g.node").first.click()
    press_button(explorer, "Show its graph")
    explorer.page.go_back()
    expect(explorer.locator("output")).to_contain_text("1 of")
    expect(explorer.get_by_role("heading", name="Inputs of #0")).to_be_visible()
    tab(explorer, "Streams")
    explorer.get_by_label("Zoom").select_option("4×")
    tab(explorer, "Functions")
    expect(explorer.get_by_role("button", pressed=True)).to_have_text("3. ctx")
    tab(explorer, "Streams")
    expect(explorer.get_by_label("Zoom")).to_have_value("4×")


def test_the_step_tab_has_an_address_and_comes_back(explore):
    spans = [replace(span, nodes=(*span.nodes, *"abcdefghijklm")) for span in PROFILE.spans]
    run = run_of(replace(PROFILE, spans=tuple(spans)))
    explorer = explore(run)
    tab(explorer, "Step")
    explorer.locator('[data-module="h.0"]').get_by_role("button", name="0", exact=True).click()
    explorer.page.keyboard.press("+")
    explorer.get_by_label("Table").select_option(index=1)
    press_button(explorer, "2 more")
    expect(row(explorer, "nodes in the graph").get_by_role("button")).to_have_count(14)
    picture = "canvas => canvas.toDataURL()"
    drawn, table = explorer.get_by_label("Timeline").evaluate(picture), explorer.locator("table").inner_text()
    press_button(explorer, "mm")
    explorer.page.go_back()
    for each in (explorer, explore(run, explorer.page.url.partition("#")[2])):
        expect(each.locator(".panel")).to_contain_text("h.0: 2 spans")
        expect(row(each, "module")).to_have_text("h.0.mlp.fc")
        assert each.locator("table").inner_text() == table
        assert each.get_by_label("Timeline").evaluate(picture) == drawn


def test_a_wrong_address_opens_every_tab_as_usual(explore):
    keys = "region stage node from around hops colour show code line kernel by function page step recording"
    keys += " zoom memory bar moment view table module source"
    for run in (js.load(SAMPLE), run_of()):
        explorer = explore(run, "&".join(f"{key}=constructor" for key in ["tab", *keys.split()]))
        expect(explorer.get_by_role("tab", selected=True)).to_have_text("Summary")
        for name in explorer.get_by_role("tab").all_inner_texts():
            tab(explorer, name)
            assert not re.search("undefined|NaN", explorer.get_by_role("tabpanel").inner_html())
        tab(explorer, "Graphs")
        expect(explorer.locator(".panel")).to_contain_text("has no node for constructor")


def test_a_change_of_stage_keeps_the_selection(explore, classifier):
    explorer = graphs_of(explore, classifier)
    select(explorer, "addmm_2")
    for stage, op in [("dynamo", "linear"), ("backward", "saved"), ("forward", "addmm"), ("joint", "addmm")]:
        explorer.get_by_role("group", name="Stage").get_by_role("button", name=stage).click()
        expect(row(explorer, "op")).to_contain_text(op)
        expect(row(explorer, "module")).to_have_text("layers.1.up")
        assert is_inside(explorer.locator(".node.selected"), explorer.locator(".canvas"))
    expect(heading(explorer)).to_have_text("addmm_2")


def test_the_slider_acts_before_it_is_released(explore):
    explorer = explore("two_parameters")
    tab(explorer, "CUDA graphs")
    area, mouse = explorer.get_by_label("Step", exact=True).bounding_box(), explorer.page.mouse
    mouse.move(area["x"] + area["width"] - 5, area["y"] + area["height"] / 2)
    mouse.down()
    mouse.move(area["x"], area["y"] + area["height"] / 2, steps=4)
    expect(explorer.locator("output")).to_contain_text(re.compile("^0 of"))


def test_the_bars_of_streams_work_by_keyboard(explore):
    explorer = explore("towers")
    tab(explorer, "Streams")
    explorer.get_by_label("Zoom").focus()
    press, focused = explorer.page.keyboard.press, explorer.locator(".bar:focus")
    press("Tab")
    first = focused.bounding_box()
    press("ArrowDown")
    below = focused.bounding_box()
    assert below["y"] > first["y"]
    press("ArrowRight")
    assert focused.bounding_box()["x"] > below["x"]
    stream = focused.get_attribute("aria-label").rpartition(" on ")[2]
    press("Enter")
    expect(row(explorer, "stream")).to_have_text(stream)


@pytest.mark.parametrize("name", ["Summary", "Graphs", "Saved tensors"])
def test_changing_the_region_by_key_keeps_the_focus(explore, name):
    explorer = explore(js.load(SAMPLE))
    tab(explorer, name)
    regions = explorer.get_by_label("Region", exact=True)
    regions.focus()
    for key, option in (("End", regions.locator("option").last), ("Home", regions.locator("option").first)):
        explorer.page.keyboard.press(key)
        expect(regions).to_have_value(option.inner_text())
        expect(regions).to_be_focused()


def test_after_the_theme_button_it_follows_the_next_change_of_the_system(explore):
    explorer = explore("healthy", color_scheme="light")
    explorer.get_by_label("Light or dark").click()
    explorer.get_by_label("Light or dark").click()
    explorer.page.emulate_media(color_scheme="dark")
    expect(explorer).to_have_css("color-scheme", "dark")


@pytest.mark.parametrize("name", ["towers", "offloading"])
def test_at_900_pixels_a_graph_opens_at_a_size_that_can_be_read(explore, name):
    explorer = explore(name)
    explorer.page.set_viewport_size({"width": 900, "height": 700})
    tab(explorer, "Graphs")
    assert explorer.locator(".canvas").evaluate(SMALLEST_TEXT) > 9.8


def test_at_900_pixels_no_column_is_cut(explore):
    record = runfile.read(recorded("towers"))
    line, module = Source("sdpa_attention.py", 154), "transformer.h.10.attn.c_attn"
    saved = tuple(
        replace(each, name="convert_element_type_17", shape=(4, 12, 256, 256), module=module, source=line)
        for each in record.regions[0].saved
    )
    record = replace(record, regions=(replace(record.regions[0], saved=saved),))
    explorer = explore(js.Run(lambda: record))
    for width in (900, 760):  # the second is what a notebook's cell leaves of the first
        explorer.page.set_viewport_size({"width": width, "height": 700})
        tab(explorer, "Saved tensors")
        for by in ("tensor", "module", "line"):
            press_button(explorer, f"by {by}")
            assert explorer.locator(".scrolls").evaluate("each => each.scrollWidth - each.clientWidth") == 0


def test_it_zooms_to_a_hit_and_to_an_opened_box(explore, classifier):
    explorer = graphs_of(explore, classifier)
    canvas = explorer.locator(".canvas")

    def zoom_out():
        for _ in range(5):
            explorer.get_by_label("Zoom out").click()
        assert canvas.evaluate(SMALLEST_TEXT) < 5

    zoom_out()
    box(explorer, "▸").dispatch_event("click")
    assert canvas.evaluate(SMALLEST_TEXT) > 9.8
    assert is_inside(explorer.locator(".cursor > .head .title"), canvas)
    for name in ("tanh_1", "addmm_2", "addmm_2"):  # the last is drawn already
        zoom_out()
        select(explorer, name)
        assert canvas.evaluate(SMALLEST_TEXT) > 9.8
        assert is_inside(explorer.locator(".node.selected"), canvas)
    zoom_out()
    before = box(explorer, "tanh_1").bounding_box()
    box(explorer, "tanh_1").dispatch_event("click")
    expect(heading(explorer)).to_have_text("tanh_1")
    assert box(explorer, "tanh_1").bounding_box() == pytest.approx(before, abs=2)


def test_the_memory_chart_fills_its_height_under_a_far_higher_measured_peak(explore):
    record = replace(runfile.read(recorded("towers")), peak_bytes=400 * 2**20)
    chart = explore(js.Run(lambda: record)).get_by_label("Memory over the step")
    expect(chart).to_contain_text(re.compile(r"measured [\d.]+ MiB, off this scale"))
    assert chart.locator("path").first.bounding_box()["height"] > 0.6 * chart.bounding_box()["height"]


def test_the_rest_of_what_is_alive_at_the_peak_opens_and_adds_up(explore):
    def step(x):
        return sum(x[: 4 * size].exp().sum() for size in range(1, 13))

    run = js.capture(step, (torch.ones(48, requires_grad=True),), backend="aot_eager")
    explorer = explore(run)
    explorer.get_by_role("button", name=re.compile(r"^\d+ more")).click()
    sizes = explorer.locator(".pair td:nth-child(2)").all_inner_texts()
    assert sum(int(size.removesuffix(" B")) for size in sizes) == run.regions[0].memory.peak_bytes
