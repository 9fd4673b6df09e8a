"""The command line. Only `record` imports torch."""

import argparse
import sys
from collections.abc import Sequence

import jointscope as js
from jointscope.api import script
from jointscope.model.runfile import MAX_BYTES

_FOUND, _UNUSABLE = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    given = _parser().parse_args(words)
    try:
        if given.command != "record":
            return _read(given)
        target, spec = (
            script.target_for(given.output, given.script),
            script.find(given.script, given.module),
        )
    except (OSError, js.RunFileError) as error:
        print(f"jointscope: {error}", file=sys.stderr)
        return _UNUSABLE
    start = len(words) - len(given.arguments)
    start -= words[start - 1] == "--"  # argparse takes that for its own
    script.record(target, spec, [given.script, *words[start:]])
    return 0


def _read(given: argparse.Namespace) -> int:
    runs = [js.load(path, max_bytes=given.max_bytes) for path in given.files]
    if given.command == "diff":
        print(found := js.diff(*runs))
        return _FOUND * bool(given.exit_code and found)
    if given.command == "check":
        return max([_check(path, run, given.ignore) for path, run in zip(given.files, runs, strict=True)])
    if given.html is None:
        print(runs[0])
    elif not given.html.lower().endswith((".html", ".htm")):
        raise OSError(f"Cannot write the explorer to {given.html}: give a name that ends in .html.")
    else:
        runs[0].to_html(given.html)
    return 0


def _check(path: str, run: js.Run, ignore: list[str]) -> int:
    status, verdict = 0, "no errors or warnings"
    try:
        run.assert_clean(ignore)
    except AssertionError as error:
        status, verdict = _FOUND, str(error)
    print(f"{path}: {verdict}", *(f"not checked: {gap}" for gap in run.unchecked), sep="\n")
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jointscope", description=js.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, files: int | str | None) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=text, description=text)
        if files:
            made.add_argument("files", metavar="FILE", nargs=files, help="a saved run")
            made.add_argument("--max-bytes", type=int, default=MAX_BYTES, help="as for js.load")
        return made

    record = command("record", "watch an unchanged script, and save the run however it ends", None)
    record.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="under torchrun, each rank adds .rankN"
    )
    record.add_argument(
        "-m", "--module", action="store_true", help="the script is a module, as for python -m"
    )
    record.add_argument("script")
    record.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    show = command("show", "print a run's summary, or write its explorer", 1)
    show.add_argument("-o", "--html", metavar="PAGE", help="write the explorer to this file instead")
    diff = command("diff", "print what changed from the first run to the second", 2)
    diff.add_argument("--exit-code", action="store_true", help="exit with 1 if anything did")
    check = command("check", "exit with 1 if a run has errors or warnings", "+")
    check.add_argument(
        "--ignore", metavar="CODE", action="append", default=[], help="a code, or code:FunctionName"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
