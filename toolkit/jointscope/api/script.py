"""`jointscope record`: runs a script as Python would, under `watch`, and saves the run on exit."""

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


def output_path(output: str, script: str) -> Path:
    """The run file is validated up front, so that a bad path fails before training."""
    target = runfile.target_of(output)
    if target.suffix == ".py" or target == Path(script).resolve():
        raise OSError(f"Will not save a run over {output}. Write -o run.json.gz, and then the script.")
    if not runfile.is_stream(target) and not os.access(target.parent, os.W_OK):
        raise OSError(f"Cannot save to {output}: its folder is not writable.")
    return target


def _file_of_rank(target: Path, rank: int | str | None) -> Path:
    if rank is None or runfile.is_stream(target):
        return target
    stem, dot, suffixes = target.name.partition(".")
    return target.with_name(f"{stem}.rank{rank}{dot}{suffixes}")


def find_script(script: str, is_module: bool) -> ModuleSpec:
    spec = None
    if is_module:
        sys.path[0] = os.getcwd()
        try:
            spec = importlib.util.find_spec(script)
            if spec and spec.submodule_search_locations:
                spec = importlib.util.find_spec(f"{script}.__main__")
        except ImportError as error:
            raise OSError(f"Cannot find the module {script}: {error}") from None
    elif os.path.isfile(script):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        path = os.path.abspath(script)
        spec = ModuleSpec("__main__", SourceFileLoader("__main__", path), origin=path)
    if spec is None:
        raise OSError(f"There is no script {script}. Give its path, or -m and a module's name.")
    return spec


def record(output: Path, spec: ModuleSpec, argv: list[str], profile: bool = False) -> None:
    """Avoids runpy, which restores `__main__` before the script's threads and atexit hooks finish."""
    code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = spec.origin
    main.__loader__ = spec.loader
    sys.argv = argv
    if spec.name != "__main__":
        main.__spec__ = spec
        main.__package__ = spec.parent
        sys.argv[0] = spec.origin or ""
    stack = ExitStack()
    pid = os.getpid()
    launched_as = os.environ.get("RANK")
    run = stack.enter_context(watch(profile=profile))

    has_finished = False

    def save() -> None:
        if pid != os.getpid():  # forked children inherit this handler, and must not save
            return
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # srun and mpirun set no RANK. There, rank 0 keeps the plain name, as a group of one process must.
        target = _file_of_rank(output, launched_as or run.rank or None)
        is_empty = not run.regions and all(each.code == "nothing-compiled" for each in run.findings)
        # A script that did finish replaces the file anyway, or a check of that file would pass on stale data.
        if is_empty and not run.cudagraphs.events and not has_finished and target.is_file():
            outcome = f"kept {target} as it was, since the script stopped before it compiled anything"
        else:
            run.save(target)
            outcome = f"saved {str(run).splitlines()[0]} to {target}"
        print(f"jointscope: {outcome}", file=sys.stderr, flush=True)

    # torchrun sends SIGTERM to the other ranks when one fails, and job schedulers do at the time limit.
    def terminate(signum: int, frame: object) -> None:
        try:
            save()
        finally:
            signal.signal(signum, signal.SIG_DFL)
            signal.raise_signal(signum)

    signal.signal(signal.SIGTERM, terminate)
    atexit.register(save)
    atexit.register(stack.close)
    try:
        exec(code, vars(main))
        has_finished = True
    except SystemExit as stop:
        has_finished = not stop.code and {"-h", "--help"}.isdisjoint(argv)
        raise
    except Exception:
        with stack:  # so that the run gets a finding, if the error is the compiler's
            raise
