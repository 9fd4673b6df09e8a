"""js.sweep: its points, and its picture."""

import pytest

import jointscope as js
from pictures import share_of_colour, texts
from programs.plans import MIB, arguments, residual

pytestmark = pytest.mark.usefixtures("repeatable_plans")


def test_a_sweep_has_both_curves_and_names_what_it_cannot_reach():
    found = js.sweep(
        residual, arguments(layers=4), peaks=["12MiB", "1MiB"], budgets=[1.0, 0.1], backend="aot_eager"
    )
    whole, low, planned, impossible = found.points
    assert whole.peak_bytes > max(low.peak_bytes, 12 * MIB)
    assert planned.peak_bytes <= 12 * MIB
    assert impossible.failure.startswith("the lowest is")
    assert {"1", "0.1", "12.0 MiB", f"not drawn: peak 1.0 MiB: {impossible.failure}"} <= set(texts(found))
    assert min(share_of_colour(found, colour) for colour in ("#D55E00", "#0072B2")) > 0


@pytest.mark.full
def test_a_sweep_of_memory_counts_what_was_there_before_in_every_point():
    given = arguments(layers=4)
    (plain,) = js.sweep(residual, given, peaks=[], budgets=1.0, backend="aot_eager").points
    found = js.sweep(residual, given, memory=["14MiB", MIB], budgets=1.0, backend="aot_eager")
    whole, planned, impossible = found.points
    assert whole.peak_bytes == plain.peak_bytes + sum(each.nbytes for each in given)
    assert 11 * MIB < planned.peak_bytes <= 14 * MIB
    assert impossible.failure.startswith("the lowest is")
    assert {"14MiB", "js.compile(memory=...)"} <= set(texts(found))


def test_a_sweep_takes_single_numbers_and_names_itself_in_an_error():
    given = arguments(layers=2)
    found = js.sweep(residual, given, peaks=20 * MIB, budgets=1.0, backend="aot_eager")
    assert [(each.kind, each.label) for each in found.points] == [("budget", "1"), ("peak", "20.0 MiB")]
    with pytest.raises(TypeError, match=r"sweep\(fn, \(x,\)\)"):
        js.sweep(residual, given[0])
