"""The exported explorer in a browser, on runs that were recorded on a GPU."""

import itertools
import re

import pytest
import torch

import jointscope as js
from browsing import box, row, tab
from exploring import ROOT, select
from jointscope.view.graph_dot import heading
from options import share
from profiles import run_of
from programs.limited import build, train
from programs.small import Block

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect
STORED = sorted([*ROOT.glob("notebooks/recorded/*.gz"), *ROOT.glob("tests/samples/*.gz")])
OVERLAPS = """svg => {
    const closed = [...svg.querySelectorAll(".node, .fold, .tag")];
    const boxes = closed.map(each => each.querySelector(".body").getBoundingClientRect());
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const spills = [...svg.querySelectorAll(":is(.node, .fold, .tag) > text:not(.hits)")].filter(
        text => text.getBBox().width > text.parentNode.querySelector(".body").getBBox().width);
    return boxes.filter((a, at) => boxes.slice(at + 1).some(b => meet(a, b))).length + spills.length;
}"""


@pytest.fixture(scope="module")
def deep():
    return js.capture(
        torch.nn.Sequential(*(Block() for _ in range(7))), (torch.ones(2, 8),), backend="aot_eager"
    )


@pytest.mark.parametrize("path", share(STORED, 6), ids=lambda path: path.name)
def test_every_tab_and_stage_of_a_stored_run_draws_without_overlap(explore, path):
    explorer = explore(run := js.load(path))
    expect(explorer).to_be_visible()
    for name in explorer.get_by_role("tab").all_inner_texts():
        tab(explorer, name)
        assert not re.search(
            "undefined|NaN|object Object", explorer.get_by_role("tabpanel").inner_html()[:50_000]
        )
    if run.regions:
        tab(explorer, "Graphs")
    for stage in explorer.get_by_role("group", name="Stage").get_by_role("button").all():
        stage.click()
        for _ in range(min(3, explorer.locator(".fold").count())):
            explorer.locator(".fold").last.dispatch_event("click")
        assert explorer.locator(".canvas").evaluate(OVERLAPS) == 0


def test_a_repeat_shows_one_copy_and_a_search_turns_to_another(explore, deep):
    explorer = explore(deep)
    tab(explorer, "Graphs")
    box(explorer, re.compile(r"identical.*saves")).click()
    expect(explorer.locator(".repeat > .head")).to_contain_text("1 of")
    select(explorer, "tanh_5")
    expect(explorer.locator(".repeat > .head .title")).to_have_text("▾ 5")
    expect(box(explorer, "tanh_4")).to_have_count(0)
    explorer.get_by_label("Previous copy").dispatch_event("click")
    expect(box(explorer, "tanh_4")).to_have_count(1)


def test_the_links_between_stages_are_those_of_python(explore):
    run = js.load(ROOT / "notebooks/recorded/rms_norm.json.gz")
    explorer, (region,) = explore(run), run.regions
    tab(explorer, "Graphs")
    for stage in ("dynamo", "joint", "backward"):
        explorer.get_by_role("button", name=stage, exact=True).click()
        for node in itertools.islice((each for each in getattr(region, stage).nodes if each.computes), 8):
            select(explorer, node.name)
            for other, nodes in region.links(node).items():
                shown = explorer.locator(f'[data-stage="{other}"] button').all_inner_texts()
                expected = list(map(heading, nodes))
                assert other == stage or shown[:8] == expected[:8]


def test_the_neighbourhood_has_what_feeds_a_node_and_what_it_feeds(explore, deep):
    explorer, joint = explore(deep), deep.regions[0].joint
    tab(explorer, "Graphs")
    select(explorer, "tanh_3")
    explorer.get_by_role("button", name="Neighbourhood only").click()
    explorer.get_by_label("Hops").select_option("1")
    expected = {
        "tanh_3",
        *joint.node("tanh_3").inputs,
        *(each.name for each in joint.nodes if "tanh_3" in each.inputs),
    }
    assert set(explorer.locator(".node > title").all_text_contents()) == expected


def test_it_works_by_keyboard_alone(explore, deep):
    explorer = explore(deep)
    expect(explorer).to_be_visible()
    press = explorer.page.keyboard.press
    press("Tab")
    press("ArrowRight")
    expect(explorer.get_by_role("tab", selected=True)).to_have_text("Graphs")
    for _ in range(12):
        press("Tab")
        if explorer.locator(".canvas:focus").count():
            break
    for _ in range(6):
        press("ArrowDown")
        if explorer.locator(".fold.cursor").count():
            break
    press("Enter")
    expect(explorer.locator(".frame.cursor")).to_have_count(1)
    press("Backspace")
    expect(explorer.locator(".fold.cursor")).to_have_count(1)
    press("/")
    explorer.page.keyboard.type("tanh_2\n")
    expect(row(explorer, "op")).to_have_text("aten.tanh.default")


def test_it_pans_zooms_and_takes_another_colouring(explore, deep):
    explorer = explore(deep)
    tab(explorer, "Graphs")
    first, mouse = explorer.locator(".fold").first, explorer.page.mouse
    before, folds = first.bounding_box(), explorer.locator(".fold").count()
    mouse.move(before["x"] + 20, before["y"] + 20)
    mouse.down()
    mouse.move(before["x"] + 70, before["y"] + 50, steps=3)
    mouse.up()
    assert first.bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=1)
    assert explorer.locator(".fold").count() == folds
    explorer.get_by_label("Zoom in").click()
    assert first.bounding_box()["width"] == pytest.approx(1.25 * before["width"], rel=0.02)
    explorer.get_by_label("Colour").select_option("phase")
    expect(explorer.locator(".legend")).to_have_text("forwardbackward")


def test_the_theme_is_the_systems_until_it_is_chosen(explore, deep):
    explorer = explore(deep, color_scheme="dark")
    expect(explorer).to_have_css("color-scheme", "dark")
    explorer.get_by_label("Light or dark").click()
    expect(explorer).to_have_css("color-scheme", "light")


def test_a_race_leads_to_the_node_that_races(explore):
    explorer = explore("fan_out")
    explorer.locator(".finding", has_text="stream-race").first.get_by_role("button", name="its node").click()
    expect(row(explorer, "races with")).to_be_visible()
    tab(explorer, "Streams")
    explorer.locator(".bar.jumps").first.click()
    expect(explorer.locator(".node.selected")).to_have_count(1)


def test_the_slider_highlights_the_path_of_a_step(explore):
    explorer = explore("two_parameters")
    tab(explorer, "CUDA graphs")
    expect(explorer.locator("g.active .title")).to_have_text(["#2 forward", "#3 backward"])
    explorer.get_by_label("Step", exact=True).fill("3")
    expect(explorer.locator("g.active .title")).to_have_text(["#0 forward", "#1 backward"])


def test_a_function_is_stepped_through_and_leads_to_its_kernel(explore):
    explorer = explore("rms_norm")
    tab(explorer, "Functions")
    explorer.get_by_role("button", name="2. forward").click()
    expect(explorer.locator(".page")).to_contain_text("registers")
    explorer.get_by_role("button", name="its backward in the graph").click()
    expect(row(explorer, "forward partner")).to_be_visible()


@pytest.mark.parametrize(("grouping", "column"), [("tensor", "size"), ("line", "saved")])
def test_sizes_sort_across_units(explore, grouping, column):
    def step(x):
        small = x[:200].exp()
        large = x.exp()
        medium = x[:7680].exp()
        return small.sum() + large.sum() + medium.sum()

    explorer = explore(js.capture(step, (torch.ones(2**19, requires_grad=True),), backend="aot_eager"))
    tab(explorer, "Saved tensors")
    explorer.get_by_role("button", name=f"by {grouping}").click()
    sizes = explorer.locator("td", has_text=re.compile(r"^[\d.]+ \w*B"))
    explorer.get_by_role("button", name=column, exact=True).click()  # they start with the largest
    expect(sizes).to_contain_text(["800 B", "30.0 KiB", "2.0 MiB"])
    explorer.get_by_role("button", name=column, exact=True).click()
    expect(sizes).to_contain_text(["2.0 MiB", "30.0 KiB", "800 B"])


def test_a_run_with_no_region_says_so(explore):
    with js.watch() as run:
        pass
    explorer = explore(run)
    expect(explorer.get_by_role("tab")).to_have_text(["Summary"])
    expect(explorer).to_contain_text("No compiled graph was seen")


def test_the_step_tab_draws_the_memory_limit_and_lists_the_plans(explore):
    with js.watch(profile=1) as run:
        train(*build("blocks", lambda block: js.compile(block, backend="aot_eager", memory="20MiB")), steps=7)
    explorer = explore(run)
    explorer.page.evaluate(
        "CanvasRenderingContext2D.prototype.fillText = (text) => (window.written += text); 0"
    )
    tab(explorer, "Step")
    explorer.page.wait_for_function("window.written?.includes('limit 20.0 MiB')")
    explorer.get_by_label("Table").select_option(label="Memory plans, for one call")
    expect(explorer.get_by_role("row").nth(1)).to_contain_text(re.compile(r"Block \(calls? 1.*MiB"))


def test_the_step_tab_leads_from_a_span_to_its_line_its_module_and_its_node(explore):
    explorer = explore(run_of(rank=1), color_scheme="dark")
    expect(explorer.get_by_role("tab")).to_have_text(["Summary", "Step", "Graphs", "Saved tensors"])
    expect(explorer.get_by_role("tabpanel")).to_contain_text(re.compile(r"rank 1.*Most time: h\.\*\.mlp"))
    explorer.get_by_role("button", name="Open Step").click()
    timeline, title = explorer.get_by_label("Timeline"), explorer.locator(".panel h3")
    press, mouse, area = explorer.page.keyboard.press, explorer.page.mouse, timeline.bounding_box()

    def main_lane_at(share):
        return area["x"] + 124 + share * (area["width"] - 136), area["y"] + 42

    mouse.click(*main_lane_at(0.2))
    expect(row(explorer, "module")).to_have_text("h.1.mlp.fc")
    expect(row(explorer, "rate")).to_have_text("100 TFLOP/s")
    press("ArrowRight")
    expect(row(explorer, "phase")).to_have_text("recompute, in region 0/0")
    expect(row(explorer, "source")).to_contain_text("return gelu(x) if a < b else x")
    press("ArrowDown")
    expect(row(explorer, "not hidden by compute")).to_have_text("1.0 ms")
    press("ArrowDown")
    press("ArrowLeft")
    expect(explorer.locator(".panel")).to_contain_text(re.compile(r"Idle.*aten::item.*train\.py:30"))
    press("p")
    expect(row(explorer, "allocated")).to_contain_text("60.0 MiBsaved 32.0 MiB")

    press("Escape")
    for _ in range(2):  # to the middle quarter of the step, which is then dragged to its start
        press("+")
    mouse.click(*main_lane_at(0.9))
    expect(row(explorer, "phase")).to_contain_text("backward")
    mouse.move(*main_lane_at(0))
    mouse.down()
    mouse.move(*main_lane_at(1.3), steps=2)
    mouse.up()
    mouse.click(*main_lane_at(0.5))
    expect(row(explorer, "phase")).to_contain_text("forward")

    layer = explorer.locator('[data-module="h.1"] td')
    expect(layer).to_contain_text(["1", "3.0 ms", "6.0 ms", "1.0 ms", "10.0 ms"])
    explorer.get_by_label("Children of h.0", exact=True).press("Enter")
    explorer.locator('[data-module="h.0.mlp"]').get_by_role("button", name="mlp", exact=True).click()
    expect(explorer.locator(".panel")).to_contain_text("h.0.mlp: 2 spans, 2.0 ms in all")
    explorer.get_by_role("button", name="Highlight this line's spans").click()
    press("Enter")
    expect(explorer.get_by_role("tab", selected=True)).to_have_text("Graphs")
    expect(row(explorer, "time of its kernels in a step")).to_be_visible()
    explorer.get_by_label("Colour").select_option("time")
    expect(explorer.locator(".legend")).to_contain_text("up to")
    tab(explorer, "Step")
    explorer.get_by_role("button", name="Show all").click()
    press("0")
    mouse.click(*main_lane_at(0.6))
    row(explorer, "nodes in the graph").get_by_role("button").click()
    expect(title).to_have_text("mm_1")
