"""The `%%jointscope` cell magic."""

import ast
from typing import Any

from jointscope.api.observe import watch
from jointscope.api.run import Run


def load_ipython_extension(shell: Any) -> None:
    """Registers `%%jointscope`, which runs a cell under `watch`. Importing jointscope in IPython does too.

    >>> import IPython, jointscope as js
    >>> js.load_ipython_extension(shell := IPython.InteractiveShell.instance())  # as %load_ext does
    >>> "jointscope" in shell.magics_manager.magics["cell"]
    True
    """
    from IPython.core.error import UsageError
    from IPython.display import display

    def jointscope(line: str, cell: str) -> Run:
        """`%%jointscope [--profile] [NAME]` runs the cell under js.watch, and keeps the run as NAME."""
        words = line.partition("#")[0].split()
        if (name := " ".join(each for each in words if each != "--profile")) and not name.isidentifier():
            raise UsageError(f"%%jointscope takes --profile and a name for the run, and not {name!r}.")
        source = "\n" + shell.transform_cell(cell)  # so that line numbers are the cell's
        file = shell.compile.cache(source, len(shell.history_manager.input_hist_raw) - 1, raw_code=source)
        tree = ast.parse(source, file)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        scopes = shell.user_global_ns, shell.user_ns
        with watch(profile="--profile" in words) as run:
            if name:
                shell.user_ns[name] = run
            try:
                exec(shell.compile(tree, file, "exec"), *scopes)
                value = (
                    eval(shell.compile(ast.Expression(last.value), file, "eval"), *scopes) if last else None
                )
            except BaseException:
                display(run)
                raise
        if value is not None and not shell.displayhook.semicolon_at_end_of_expression(source):
            display(value)
        return run

    shell.register_magic_function(jointscope, "cell")
