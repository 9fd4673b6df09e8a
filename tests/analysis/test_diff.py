import dataclasses
from pathlib import Path

import pytest
import torch

import jointscope as js
from jointscope.model.profile import Allocation, Profile, Span
from profiles import ESTIMATE, MIB, MS, run_of
from programs.small import Net, leaf


def captured(fn, *args, **options):
    return js.capture(fn, args or (leaf(4, 8),), **{"backend": "aot_eager"} | options)


def changed(changes):
    return {(each.what, each.where): (each.a, each.b) for each in changes}


def test_other_names_and_lines_are_no_change():
    def one(x):
        wave = x.sin()
        return wave * x.cos()

    def other(given):
        second = given.cos()
        first = given.sin()
        return first * second

    found = js.diff(captured(one, torch.ones(4)), captured(other, torch.ones(4)))
    assert not found
    assert "The runs match" in repr(found)


def test_one_more_op_is_all_that_is_listed_though_it_renames_the_rest():
    a, b = (
        captured(lambda x: x.sin().exp().sin(), torch.ones(4)),
        captured(lambda x: x.sin().sin().exp().sin(), torch.ones(4)),
    )
    found = js.diff(a, b)
    assert changed(found.ops) == {("aten.sin.default", "forward"): (2, 3)}
    assert [(each.a.name, each.b.name) for each in found.regions] == [(a.regions[0].name, b.regions[0].name)]


def test_the_same_ops_in_another_order_or_dtype_differ():
    x = torch.ones(4)
    a = captured(lambda x: x.sin().cos(), x)
    assert changed(js.diff(a, captured(lambda x: x.cos().sin(), x)).ops)[
        "aten.cos.default of an input", "forward"
    ] == (0, 1)
    wider = js.diff(a, captured(lambda x: x.sin().cos(), x.double()))
    assert changed(wider.ops)["aten.sin.default f64[4]", "forward"] == (0, 1)


def test_saved_bytes_and_peaks_are_those_of_the_runs():
    model, x = Net(), leaf(64, 8)
    a, b = captured(model, x), js.capture(js.compile(model, backend="aot_eager", saved=js.hooks.bf16), (x,))
    found = js.diff(a, b)
    totals, (first,), (second,) = changed(found.totals), a.regions, b.regions
    assert totals["saved activations", ""] == (first.activation_bytes, second.activation_bytes)
    assert totals["measured peak", ""] == (a.peak_bytes, b.peak_bytes)
    assert (
        sum(each.b - each.a for each in found.saved) == second.activation_bytes - first.activation_bytes < 0
    )


def test_a_finding_that_only_moved_down_is_not_new():
    def breaks(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    clean, broken = captured(lambda x: x.sin().cos()), captured(breaks)
    assert (
        js.diff(clean, broken).new_findings == js.diff(broken, clean).gone_findings == broken.findings != ()
    )
    moved = [
        dataclasses.replace(each, source=dataclasses.replace(each.source, line=1)) for each in broken.findings
    ]
    assert not js.diff(broken, js.Run(lambda: dataclasses.replace(broken._current(), findings=tuple(moved))))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("*/*.json.gz")), ids=lambda path: path.name
)
def test_a_stored_run_equals_itself(path):
    assert not js.diff(js.load(path), js.load(path))


def test_names_stay_text_and_a_path_is_refused():
    model = torch.nn.ModuleDict({"<img src=x>": torch.nn.Linear(8, 8)})
    found = js.diff(captured(torch.sin), captured(lambda x: model["<img src=x>"](x).sin()))
    assert "<img src=x>" in repr(found)
    assert "<img" not in found._repr_html_()
    with pytest.raises(TypeError, match=r"js\.load"):
        js.diff("a.json.gz", "b.json.gz")


def layers(ms, mib=(10,) * 8):
    spans = tuple(Span("k", 0.0, each * MS, module=f"h.{at}.mlp") for at, each in enumerate(ms))
    blocks = tuple(Allocation(int(each * MIB), "saved", module=f"h.{at}.mlp") for at, each in enumerate(mib))
    return run_of(Profile(sum(ms) * MS, spans=spans, allocations=blocks))


@pytest.mark.parametrize(
    ("ms", "named"),
    [
        ([10.3, 9.8] * 4, []),
        ([10] * 7 + [12], ["h.7.mlp"]),
        ([10] * 7 + [30], ["(whole step)", "h.7.mlp"]),
        ([8] * 8, ["(whole step)", "h.*.mlp"]),
    ],
)
def test_a_change_in_time_is_that_of_one_layer_or_of_all_and_noise_is_none(ms, named):
    found = js.diff(layers([10] * 8), layers(ms))
    assert [each.what for each in found.time] == named
    assert ("within noise" in repr(found)) == ("(whole step)" not in named)
    assert ("except in time" in repr(found)) == bool(named)
    assert ("faster" in repr(found)) == (ms[0] == 8)
    assert not found


def test_a_module_that_holds_more_at_the_peak_is_named():
    a = layers([10] * 8)
    found = js.diff(a, layers([10] * 8, [10.01] * 7 + [20]))
    assert found
    assert changed(found.memory) == {("h.7.mlp", "saved"): (10 * MIB, 20 * MIB)}
    assert "+10.0 MiB" in found._repr_html_()
    assert not js.diff(a, layers([10] * 8, [10.01] * 8))


@pytest.mark.parametrize("profile", [None, ESTIMATE])
def test_times_that_one_run_lacks_are_not_compared(profile):
    found = js.diff(layers([10] * 8), run_of(profile))
    assert changed(found.totals)["step time", ""] == (pytest.approx(80 * MS), None)
    assert not found.time
    assert ("estimated" in repr(found)) == bool(profile)


def test_on_the_cpu_a_slower_module_needs_more_work_or_a_slower_step():
    def on_cpu(step_ms, ms, flops=0):
        spans = (Span("k", 0.0, 50 * MS, module="rest"), Span("k", 0.0, ms * MS, module="fc", flops=flops))
        record = dataclasses.replace(run_of(Profile(step_ms * MS, spans=spans))._current(), device="cpu")
        return js.Run(lambda: record)

    others = on_cpu(60, 30), on_cpu(60, 30, flops=1), on_cpu(100, 50)
    named = [[each.what for each in js.diff(on_cpu(60, 10), other).time] for other in others]
    assert named == [[], ["fc"], ["(whole step)", "fc"]]
