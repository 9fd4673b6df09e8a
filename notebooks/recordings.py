"""Lets a notebook run without a GPU: what needs one opens a run that was recorded on one.

Beside each recording is the code that made it, so that an edit to that code is noticed.
"""

import ast
import symtable
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from IPython import get_ipython
from IPython.core.inputtransformer2 import TransformerManager

import jointscope as js

FOLDER = Path(__file__).with_name("recorded")
made_here: dict[str, js.Run] = {}
_cells: list[str] = []  # as they ran, up to the running one. IPython's history is off under nbval.

if shell := get_ipython():
    shell.events.register("pre_run_cell", lambda info: _cells.append(info.raw_cell))
    # For the cell that imports this file, which has begun already.
    shell.events.register("post_run_cell", lambda result: _cells or _cells.append(result.info.raw_cell))


def on_gpu(record: Callable[[], js.Run]) -> js.Run:
    name = record.__name__
    if torch.cuda.is_available():
        made_here[name] = record()
        return made_here[name]
    if not (file := FOLDER / f"{name}.json.gz").exists():
        raise RuntimeError(f"{name} needs a GPU. There is none here, and no recording of that name.")
    run = js.load(file)
    if edited := edits(name, _cells):
        print(
            f"Your edit to {', '.join(edited)} did not run, because it needs a GPU and there is none here.\n"
            f"What follows is the code without your edit, as recorded on {run.device}.",
            file=sys.stderr,
        )
    else:
        print(f"There is no GPU here, so this is a run recorded on {run.device}.")
    return run


def edits(name: str, cells: Iterable[str]) -> list[str]:
    """The names that `cells` define otherwise than for the recording. Comments and layout do not count."""
    recorded = set(map(ast.dump, ast.parse((FOLDER / f"{name}.txt").read_text("utf-8")).body))
    changed = (each for each in code_behind(name, cells) if ast.dump(each) not in recorded)
    return sorted({bound for each in changed for bound in _names(each)[0] or [ast.unparse(each)]})


def code_behind(name: str, cells: Iterable[str]) -> list[ast.stmt]:
    """The top-level statements that define `name`, and all that they read in turn."""
    behind: dict[str, list[ast.stmt]] = {}  # what the value of each name was computed by
    for statement in _statements(cells):
        bound, read, _ = _names(statement)
        for each in bound or _changed_in_place(statement):
            earlier = [it for source in sorted(read) for it in behind.get(source, ())]
            behind[each] = list(dict.fromkeys([*earlier, statement]))
    found = list(behind.get(name, ()))
    for statement in found:  # a function looks its names up only when it is called
        called = sorted(_names(statement)[2])
        found += dict.fromkeys(it for each in called for it in behind.get(each, ()) if it not in found)
    return found


def _statements(cells: Iterable[str]) -> Iterator[ast.stmt]:
    for cell in cells:
        try:
            yield from ast.parse(TransformerManager().transform_cell(cell)).body
        except SyntaxError:  # then none of it ran
            continue


def _names(statement: ast.stmt) -> tuple[set[str], set[str], set[str]]:
    """The global names that it binds, that it reads at once, and that its functions and classes read."""
    try:
        tables = [top := symtable.symtable(ast.unparse(statement), "<cell>", "exec")]
    except SyntaxError:  # such as `await`, which only IPython allows at the top level
        return set(), set(), set()
    for table in tables:
        tables += table.get_children()
    return (
        {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()},
        {each.get_name() for each in top.get_symbols() if each.is_referenced()},
        {each.get_name() for table in tables[1:] for each in table.get_symbols() if each.is_global()},
    )


def _changed_in_place(statement: ast.stmt) -> set[str]:
    """Of `torch.backends.cudnn.benchmark = True`, that is torch."""
    targets = statement.targets if isinstance(statement, ast.Assign) else ()
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
