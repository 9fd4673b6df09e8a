"""The `jointscope` command: record, show, diff and check. Only `record` imports torch."""

import argparse
import sys
from collections.abc import Sequence

import jointscope as js
from jointscope.analysis import gate
from jointscope.api import script
from jointscope.model.runfile import MAX_BYTES
from jointscope.model.text import count

_EXIT_FOUND, _EXIT_BAD_INPUT = 1, 2
_TOLERANCE = 0.02


def main(arguments: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if arguments is None else arguments)
    args = _parser().parse_args(argv)
    try:
        if args.command != "record":
            return _run_file_command(args)
        output = script.output_path(args.output, args.script)
        spec = script.find_script(args.script, args.module)
    except (OSError, ValueError) as error:
        print(f"jointscope: {error}", file=sys.stderr)
        return _EXIT_BAD_INPUT
    start = len(argv) - len(args.arguments)
    start -= argv[start - 1] == "--"  # argparse drops a leading "--", which belongs to the script
    script.record(output, spec, [args.script, *argv[start:]], args.profile)
    return 0


def _run_file_command(args: argparse.Namespace) -> int:
    runs = [js.load(path, max_bytes=args.max_bytes) for path in args.files]
    if args.command == "diff":
        print(changes := js.diff(*runs))
        return _EXIT_FOUND * bool(args.exit_code and changes)
    if args.command == "check":
        baseline = js.load(args.baseline, max_bytes=args.max_bytes) if args.baseline else None
        if baseline is None and (args.time or args.tolerance != _TOLERANCE):
            raise ValueError("--time and --tolerance compare with another run. Give it as --baseline FILE.")
        return max([_check(path, run, baseline, args) for path, run in zip(args.files, runs, strict=True)])
    if args.html is None:
        print(runs[0])
    elif not args.html.lower().endswith((".html", ".htm")):
        raise OSError(f"Cannot write the explorer to {args.html}: give a name that ends in .html.")
    else:
        runs[0].to_html(args.html)
    return 0


def _check(path: str, run: js.Run, baseline: js.Run | None, args: argparse.Namespace) -> int:
    if baseline:
        worse, unchecked = gate.compare(
            run._current(), baseline._current(), args.tolerance, args.ignore, args.time
        )
        verdict = f"{'worse' if worse else 'no worse'} than {args.baseline}"
    else:
        worse, unchecked = list(map(str, gate.problems(run.findings, args.ignore))), []
        verdict = f"{count(len(worse), 'finding')}:" if worse else "no errors or warnings"
    gaps = (f"not checked: {gap}" for gap in (*unchecked, *run.unchecked))
    print(f"{path}: {verdict}", *worse, *gaps, sep="\n")
    return _EXIT_FOUND * bool(worse)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jointscope", description=js.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, text: str, files: int | str | None) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        if files:
            subparser.add_argument("files", metavar="FILE", nargs=files, help="a saved run")
            subparser.add_argument("--max-bytes", type=int, default=MAX_BYTES, help="unzipped size limit")
        return subparser

    record = add_command("record", "watch an unchanged script, and save the run however it ends", None)
    record.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="under torchrun, each rank adds .rankN"
    )
    record.add_argument(
        "-m", "--module", action="store_true", help="the script is a module, as for python -m"
    )
    record.add_argument("--profile", action="store_true", help="measure where a step's time and memory go")
    record.add_argument("script")
    record.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    show = add_command("show", "print a run's summary, or write its explorer", 1)
    show.add_argument("-o", "--html", metavar="PAGE", help="write the explorer to this file instead")
    diff = add_command("diff", "print what changed from the first run to the second", 2)
    diff.add_argument("--exit-code", action="store_true", help="exit with 1 if the runs differ")
    check = add_command("check", "exit with 1 if a run has errors or warnings", "+")
    check.add_argument(
        "--ignore",
        metavar="CODE",
        action="append",
        default=[],
        help="a code, file, file:line or package, or code:place",
    )
    check.add_argument("--baseline", metavar="FILE", help="fail only on what is worse than in this run")
    check.add_argument("--tolerance", type=float, default=_TOLERANCE, help="the share that the peak may rise")
    check.add_argument("--time", action="store_true", help="hold the step's time to that too")
    return parser


if __name__ == "__main__":
    sys.exit(main())
