"""The tables, pictures and summary of a step's profile."""

import io
import json
import re
from dataclasses import replace
from itertools import pairwise

import matplotlib.image
import pytest
from matplotlib.colors import to_rgb

from jointscope.model.profile import Profile, Span
from jointscope.view.step_lanes import PHASE_FILLS, ROLE_FILLS
from profiles import ESTIMATE, MIB, MS, PROFILE, run_of


def rows(table):
    return [re.split(r"\s{2,}", line.strip()) for line in repr(table).splitlines()[2:]]


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("phase", {"backward": 10, "forward": 5, "optimizer": 2.5}),
        ("region", {"0/0": 12, None: 5.5}),
        ("line", {"model.py:7": 10, None: 5.5, "model.py:8": 2}),
        ("op", {"aten.mm": 10, None: 5.5, "aten.erf": 2}),
        ("kernel", {"gemm": 10, "all_reduce": 3, "adam": 2.5, "triton_poi_0": 2}),
        ("module", {"h.1.mlp.fc": 9, None: 5.5, "h.0.mlp.fc": 1, "h.0.mlp": 1, "h.1.mlp": 1}),
    ],
)
def test_each_span_counts_once_and_the_largest_comes_first(key, expected):
    found = run_of().profile.by(key)
    assert isinstance(found, dict)
    assert list(found) == list(expected)
    assert list(found.values()) == pytest.approx([ms * MS for ms in expected.values()])


def test_memory_is_that_at_the_peak():
    profile = run_of().profile
    assert profile.memory_by("line") == {"model.py:7": 30 * MIB, None: 28 * MIB, "model.py:8": 2 * MIB}
    assert rows(profile.memory_by("module"))[0] == ["h.1.mlp.fc", "34.0 MiB", "56.7%", "saved"]
    assert profile.memory_by("role") == {role: size for role, size in profile.at_peak.items() if size}


@pytest.mark.parametrize(("method", "key"), [("by", "layer"), ("by", ["op"]), ("memory_by", "kernel")])
def test_another_key_is_refused_with_the_choices(method, key):
    with pytest.raises(ValueError, match=f"profile.{method} takes one of .*'module', 'line'"):
        getattr(run_of().profile, method)(key)


def test_kernels_have_their_rate_beside_the_devices():
    gemm, _, adam, gelu = rows(run_of().profile.by("kernel"))
    assert gemm == ["gemm", "10.0 ms", "57.1%", "3", "100 TFLOP/s", "400 TFLOP/s"]
    assert gelu[-2:] == ["≤ 1 TB/s", "not measured"]
    assert adam == ["adam", "2.5 ms", "14.3%", "1"]


def test_a_long_table_is_cut_and_its_dict_is_not():
    found = run_of(Profile(spans=tuple(Span(f"k{at}", at, 1.0) for at in range(50)))).profile.by("kernel")
    assert (len(found), len(rows(found))) == (50, 20)
    assert "the first 20 of 50" in found._repr_html_()


def test_a_collective_is_exposed_where_no_stream_computes():
    spans = (
        *(Span("a", 1.0, 2.0), Span("b", 2.0, 2.0, "side"), Span("c", 2.5, 0.5), Span("d", 6.0, 4.0)),
        Span("copy", 4.0, 2.0, kind="copy"),
        *(
            Span("c10d", *when, kind="collective")
            for when in [(0.0, 7.0), (7.0, 1.0), (9.0, 3.0), (5.0, 0.0)]
        ),
    )
    assert [each.exposed_seconds for each in run_of(Profile(spans=spans)).profile.collectives] == [3, 0, 2, 0]


def test_the_overview_folds_layers_and_scales_gaps_to_the_idle_time():
    profile = run_of().profile
    text = re.sub(" +", " ", repr(profile))
    assert text.startswith("step 17.5 ms, idle 2.0 ms (11%), peak 60.0 MiB")
    assert "h.*.mlp.fc 10.0 ms" in text
    assert "aten::item 1.5 ms 75.0% train.py:30 print(loss.item())" in text
    assert "all_reduce backward 1 8.0 MiB 3.0 ms 1.0 ms" in text
    assert "a &lt; b" in profile._repr_html_()
    assert "Collectives" not in repr(run_of(replace(PROFILE, spans=PROFILE.spans[:3])).profile)


def test_the_summary_leads_with_the_step_and_its_largest_parts():
    run = run_of(rank=0, peak_bytes=MIB)
    lines = repr(run).splitlines()[:3]
    assert lines == [
        "step 17.5 ms, peak 60.0 MiB, 1 region, 0 findings (torch 2.11 on cuda, rank 0)",
        "Most time: h.*.mlp 12.0 ms (69%), optimizer 2.5 ms (14%), idle 2.0 ms (11%)",
        "Most memory at the peak: saved 32.0 MiB (53%), optimizer 16.0 MiB (27%), parameter 8.0 MiB (13%)",
    ]
    assert all(line in run._repr_html_() for line in lines)


@pytest.mark.parametrize(
    ("profile", "words"),
    [(ESTIMATE, "estimated peak 9.0 MiB"), (replace(PROFILE, pool_bytes=MIB), "1.0 MiB held by CUDA graphs")],
)
def test_every_view_qualifies_the_peak(profile, words):
    run = run_of(profile)
    for view in (run, run.profile, run.profile.memory_by("role")):
        assert words in repr(view)
        assert words in view._repr_html_()


def pixels(picture, fill):
    image = matplotlib.image.imread(io.BytesIO(picture.png))[:, :800, :3]  # without the legends
    return (abs(image - to_rgb(fill)) < 0.02).all(axis=-1)


def test_the_picture_gives_each_phase_its_share_of_the_axis_and_marks_the_peak():
    picture = run_of(replace(PROFILE, allocations=())).profile.show()
    forward, recompute = (
        pixels(picture, PHASE_FILLS[it]).any(axis=0).sum() for it in ("forward", "recompute")
    )
    assert forward / recompute == pytest.approx(5, rel=0.1)
    drawn = [pixels(picture, PHASE_FILLS[it]).any(axis=0).nonzero()[0] for it in ("forward", "recompute")]
    assert (drawn[1].min() - drawn[0].max()) / forward == pytest.approx(2 / 5, rel=0.1)  # 4 ms if profiled
    assert "profiled step took" not in picture.svg
    assert "profiled step took 17.5 ms" in run_of(replace(PROFILE, seconds=10 * MS)).profile.show().svg
    assert "<!-- peak 60.0 MiB -->" in run_of().profile.show().svg


def test_the_limit_is_drawn_unless_it_is_far_above_the_peak():
    near, far = (run_of(replace(PROFILE, limit_bytes=each * MIB)).profile.show().svg for each in (64, 200))
    assert "<!-- limit 64.0 MiB -->" in near
    assert "<!-- limit" not in far


def test_an_estimates_picture_counts_allocations():
    picture = run_of(ESTIMATE).profile.show()
    assert "allocations, in order" in picture.svg
    saved, parameter = (pixels(picture, ROLE_FILLS[it]).any(axis=1).sum() for it in ("saved", "parameter"))
    assert parameter / saved == pytest.approx(8, rel=0.1)
    with pytest.raises(ValueError, match="nothing to show"):
        run_of(Profile()).profile.show()


def test_a_trace_has_every_span_on_tracks_without_overlap_and_memory_as_counters(tmp_path):
    at_once = Span("beside", 3 * MS, 1 * MS, "main"), Span("early", 5 * MS - 1e-6, 1 * MS, "main")
    run_of(replace(PROFILE, spans=PROFILE.spans + at_once)).profile.to_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [each for each in events if each["ph"] == "X"]
    spans = [each for each in slices if "phase" in each["args"]]
    assert sum(each["dur"] for each in spans) == pytest.approx(19_500, abs=2)
    assert {"module": "h.0.mlp.fc", "line": "model.py:7", "nodes": "mm"}.items() <= spans[0]["args"].items()
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices) if a["tid"] == b["tid"])
    allocated = {each["ts"]: each["args"]["bytes"] for each in events if each["name"] == "allocated"}
    assert max(allocated.values()) == allocated[10_000] == 60 * MIB


@pytest.mark.parametrize(
    ("stage", "times"),
    [("dynamo", ["10.0 ms", "2.0 ms"]), ("joint", ["4.0 ms", "2.0 ms", "2.0 ms", "6.0 ms"])],
)
def test_a_graph_is_coloured_by_the_time_of_its_kernels(stage, times):
    graph = getattr(run_of().regions[0], stage)
    assert re.findall(r"its kernels: ([^<]+)", graph.to_dot("time")) == times
    fills = set(re.findall(r'its kernels.*fillcolor="(#\w+)"', graph.to_dot("time")))
    assert len(fills) == 2  # 4 ms is within a factor of two of 6 ms
    assert "4.0 ms" in run_of().regions[0].forward.within("h.0.mlp").to_dot("time")


@pytest.mark.parametrize("profile", [None, ESTIMATE])
def test_without_times_the_error_says_how_to_get_them(profile):
    with pytest.raises(ValueError, match="profile=True"):
        run_of(profile).regions[0].joint.to_dot("time")
