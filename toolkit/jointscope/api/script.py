"""Runs a script as Python would, under `watch`."""

import atexit
import importlib.util
import os
import signal
import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from jointscope.api.observe import watch
from jointscope.model import runfile


def target_for(output: str, script: str) -> Path:
    """This process's file. What is wrong with it must show before hours of training, and not after."""
    target = runfile.target_of(output)
    if target.suffix == ".py" or target == Path(script).resolve():
        raise OSError(f"Will not save a run over {output}. Write -o run.json.gz, and then the script.")
    if not os.access(target.parent, os.W_OK):
        raise OSError(f"Cannot save to {output}: its folder is not writable.")
    stem, dot, suffixes = target.name.partition(".")
    rank = os.environ.get("RANK")
    return target if rank is None else target.with_name(f"{stem}.rank{rank}{dot}{suffixes}")


def find(script: str, is_module: bool) -> ModuleSpec:
    found = None
    if is_module:
        sys.path[0] = os.getcwd()
        try:
            found = importlib.util.find_spec(script)
            if found and found.submodule_search_locations:
                found = importlib.util.find_spec(f"{script}.__main__")
        except ImportError as error:
            raise OSError(f"Cannot find the module {script}: {error}") from None
    elif os.path.isfile(script):
        sys.path[0], path = os.path.dirname(os.path.realpath(script)), os.path.abspath(script)
        found = ModuleSpec("__main__", SourceFileLoader("__main__", path), origin=path)
    if found is None:
        raise OSError(f"There is no script {script}. Give its path, or -m and a module's name.")
    return found


def record(target: Path, spec: ModuleSpec, argv: list[str]) -> None:
    """Not through runpy, which would take `__main__` away before the script's threads and exit hooks end."""
    code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__, sys.argv = spec.origin, spec.loader, argv
    if spec.name != "__main__":
        main.__spec__, main.__package__, sys.argv[0] = spec, spec.parent, spec.origin or ""
    stack, process = ExitStack(), os.getpid()
    run = stack.enter_context(watch())

    def save() -> None:
        if process == os.getpid():  # and not a child that the script forked
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            run.save(target)
            print(f"jointscope: saved {str(run).splitlines()[0]} to {target}", file=sys.stderr, flush=True)

    # torchrun ends the other ranks this way when one fails, and schedulers do when time is up.
    def terminate(number: int, frame: object) -> None:
        try:
            save()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, terminate)
    atexit.register(save)
    atexit.register(stack.close)
    try:
        exec(code, vars(main))
    except Exception:
        with stack:  # so that the run gets a finding, if the error is the compiler's
            raise
