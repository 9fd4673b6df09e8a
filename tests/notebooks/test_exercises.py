"""Does each "Change one thing" that needs no GPU, and asserts what its text promises."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"


def rerun(words, *swaps, raises=None):
    """Runs the first cell that has `words` again, with each pair of `swaps` replaced in it."""
    return words, dict(zip(swaps[::2], swaps[1::2], strict=True)), raises


# For each notebook, the first words of each exercise and its steps. A string is a new cell.
EXERCISES = {
    "00": {
        "call `model.gradient": [
            "model.gradient_checkpointing_enable()\n(now,) = js.capture(model, (tokens,)).regions",
            "assert not any('mlp' in each.module for each in now.saved if each.kind == 'activation')",
            "assert any(each.module == 'h.0.mlp.c_fc' for each in now.recomputed)",
        ],
        "print `region": ["assert kernel in region.forward_code"],
        "ask for": ["assert 'h.0.attn' in run.profile.by('module') and run.profile.memory_by('line')"],
        "put a `print`": [
            rerun("class Square", "ctx.save_for", "print('hi'); ctx.save_for"),
            rerun("lambda x: Square.apply"),
            rerun("class MendedSquare", raises="print('hi')"),
        ],
        "return `doubled": [
            rerun("def two_streams", "doubled + y", "doubled + y * x"),
            "assert [node.stream for node in joint.nodes if node.kind == 'accumulation'] == ['right']",
        ],
    },
    "01": {
        "set `ctx.scales": [
            "before = {each.title: each.html for each in function.show().steps}",
            rerun(
                "class RMSNorm",
                *("(x, w, scales)", "(x, w); ctx.scales = scales"),
                *("x, w, scales = ctx.saved_tensors", "x, w, scales = *ctx.saved_tensors, ctx.scales"),
            ),
            rerun("captured = "),
            "after = {each.title: each.html for each in function.show().steps}",
            "assert 'set as ctx.scales' in after['ctx'] and before['saved'] == after['saved']",
        ],
        "in `step_with`": [
            rerun("class RMSNorm", "x.sin()", "x.exp()"),
            rerun("class Thrifty"),
            "with js.watch():\n"
            "    a, b = (torch.autograd.grad(step_with(it)(x, weight), x)[0] for it in (RMSNorm, Thrifty))",
            "assert (a - b).norm() > a.norm() / 2",
        ],
        "write `hidden.max": [
            rerun("def pooled", "hidden.amax(dim=0)", "hidden.max(dim=0).values", "assert ", "# "),
            "assert not run.findings",
        ],
    },
    "02": {
        "return `F.dropout": [
            rerun(
                "def waves", "product.cos().cos().cos()", "F.dropout(product.cos()).cos()", "assert ", "# "
            ),
            "assert {each.dtype for each in min_cut.regions[0].saved} == {'float32', 'bool'}",
        ],
        "write `run": [
            rerun(
                "def frugal",
                'frugal, (x, w), backend="aot_eager"',
                'js.compile(frugal, partition="ordered"), (x, w)',
            ),
            "assert run.regions[0].activation_bytes == 0",
        ],
        "put one checkpoint": [
            "size = lambda role: sum(each.nbytes for each in run.memory.at_peak if each.role == role)",
            "orange, blue = run.regions[0].activation_bytes, size('recomputed')",
            rerun(
                "def checkpointed",
                *("for up, down in blocks", "for a, b in zip(blocks[::2], blocks[1::2])"),
                *("block, x, up, down", "lambda x, a, b: block(block(x, *a), *b), x, a, b"),
            ),
            "assert 0.4 < run.regions[0].activation_bytes / orange < 0.6 and size('recomputed') > blue",
        ],
        "in the eager group": [
            rerun(
                "def heads",
                "        first.backward()\n        second.backward()",
                "        first.backward(retain_graph=True)\n" * 2,
                raises="already unpacked",
            ),
            "assert 'overlaps' in run.findings[-1].message and run.findings[-1].source.line == 14",
        ],
    },
    "03": {
        "leave `saved=`": [
            "with saved_tensors_hooks(pack, unpack):\n    found = js.capture(js.compile(chain), args)",
            "assert found.regions[0].activation_bytes == inside.regions[0].activation_bytes",
        ],
        "make `pack`": [
            "found = js.capture(js.compile(chain, saved=(lambda x: x / x.max().item(), unpack)), args)",
            "assert 'cannot take mm' in found.findings[0].message",
        ],
    },
    "04": {
        "capture plain": [
            "races = [each for each in js.capture(twice, (x, y)).findings if each.code == 'stream-race']",
            "if torch.__version__.startswith('2.11'):\n"
            "    assert sum('merged equal ops' in each.message for each in races) == 1",
        ]
    },
    "06": {
        'allow `"10MiB': [
            rerun("def train", '"20MiB"', '"10MiB"', raises="in the backward of Block (call 6 of 6)")
        ],
        "allow `5": [
            rerun("again = ", "9.5 * wide", "5 * wide", 'device == "cuda"', "False"),
            "assert any(choice.nodes[0].startswith('mm') for choice in again)",
        ],
        "pass `peak=lowest`": [
            "found = js.capture(js.compile(layers, backend='aot_eager', peak=lowest), args)",
            "assert abs(found.regions[0].plan.measured_bytes / lowest - 1) < 0.01",
        ],
        "leave out `backend`": [rerun("js.sweep", ', backend="aot_eager"', "")],
        "have `head`": [
            rerun(
                "def head",
                *("F.linear(hidden, weight), labels)", "z := F.linear(hidden, weight), labels), z"),
                raises="returns only that",
            )
        ],
    },
    "07": {
        "ask for `by(": [
            "assert before.profile.by('phase')['backward'] > before.profile.by('phase')['forward']"
        ],
        "ask for `before": ["assert 'down_proj' in repr(before.profile.memory_by('line'))"],
        "call `after": [
            "import pathlib, tempfile\nwith tempfile.TemporaryDirectory() as folder:\n"
            "    after.profile.to_trace(file := pathlib.Path(folder, 'step.json'))\n"
            "    assert 'model.layers.3.mlp' in file.read_text()"
        ],
        "give the last block": [
            rerun("class Model", "256, 2048, 256", "256, 256, 2048", "blocks.1", "blocks.2")
        ],
    },
}


def with_exercises(notebook, exercises):
    """Yields each cell's source, and words of the error that it must raise. Each edit is undone again."""
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            yield cell.source, None
        for words in [each for each in exercises if f"**Change one thing:** {each}" in cell.source]:
            originals = []
            for step in exercises[words]:
                if isinstance(step, str):
                    yield step, None
                    continue
                marker, swaps, raises = step
                originals.append(source := next(each for each in code if marker in each))
                for old, new in swaps.items():
                    assert old in source
                    source = source.replace(old, new)
                yield source, raises
            yield from ((source, None) for source in originals)


@pytest.mark.full
@pytest.mark.parametrize("number", EXERCISES)
def test_the_exercises_give_what_their_text_promises(number):
    (path,) = FOLDER.glob(f"{number}_*.ipynb")
    notebook = nbformat.read(path, 4)
    asked = re.findall(r"\*\*Change one thing:\*\* (.*)", "\n".join(cell.source for cell in notebook.cells))
    assert all(any(text.startswith(words) for text in asked) for words in EXERCISES[number])

    sources, expected = zip(*with_exercises(notebook, EXERCISES[number]), strict=True)
    notebook.cells = list(map(nbformat.v4.new_code_cell, sources))
    NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": FOLDER}}).execute()
    for cell, raises in zip(notebook.cells, expected, strict=True):
        errors = [f"{each.ename}: {each.evalue}" for each in cell.outputs if each.output_type == "error"]
        assert raises in "".join(errors) if raises else not errors, (cell.source, errors)
