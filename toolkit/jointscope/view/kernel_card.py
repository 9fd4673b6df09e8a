"""An HTML card for one launch of a Triton kernel: its grid, accesses, copies and compiled code."""

from html import escape

from jointscope.model.records import Copy, Kernel
from jointscope.model.text import byte_size
from jointscope.view import markup


def card(kernel: Kernel) -> str:
    facts = [
        ("grid", str(kernel.grid)),
        ("constants", ", ".join(f"{name}={value}" for name, value in kernel.constants.items()) or "none"),
        *(("autotune config", config) for config in kernel.configs),
        ("reads", _names(kernel.read)),
        ("writes", _names(kernel.written)),
        *((f"copy of {copy.argument}", _describe_copy(copy)) for copy in kernel.copies),
    ]
    parts = [f"<p><b>{escape(kernel.name)}</b>, in {kernel.phase}</p>"]
    if kernel.analysis_failed:
        warning = "Torch's mutation analysis failed, so it assumed that every argument is written."
        parts.append(markup.paragraph(warning))
    listings = [markup.details("source", kernel.source)]
    if binary := kernel.binary:
        facts += [("fastest config", binary.config)] if binary.config else []
        facts += [
            ("registers", f"{binary.registers} a thread, {binary.spills} spilled"),
            ("shared memory", byte_size(binary.shared_bytes)),
            ("time", f"{binary.microseconds:.1f} µs"),
        ]
        listings += [markup.details("TTIR", binary.ttir), markup.details("PTX", binary.ptx)]
    else:
        facts.append(("time, registers, PTX", "not measured: that takes js.capture or js.check on a GPU"))
    return markup.block("".join([*parts, markup.table((), facts), *listings]))


def _names(names: tuple[str, ...] | None) -> str:
    return "not known" if names is None else ", ".join(names) or "nothing"


def _describe_copy(copy: Copy) -> str:
    if copy.removed is None:
        return "added by functionalisation; Inductor's code for it was not seen"
    return f"added by functionalisation, and {'removed by Inductor' if copy.removed else 'still made'}"
