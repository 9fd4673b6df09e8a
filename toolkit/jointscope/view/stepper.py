"""Shows pages of HTML one at a time, with buttons that need no kernel."""

from html import escape
from typing import Any

from jointscope.view import markup
from jointscope.view.function_steps import Step
from jointscope.view.picture import Displayable

# An untrusted notebook drops <style>. It then hides the buttons, and shows all pages.
_STYLE = """
.jointscope-steps > p { display: flex !important; flex-wrap: wrap; align-items: center; gap: 0.3em 0.9em; }
.jointscope-steps label:has(:checked) { font-weight: bold; }
.jointscope-steps > div:not(.current) { display: none; }
"""
_ON_CHANGE = """
for (const [at, each] of this.querySelectorAll(':scope > div').entries())
  each.className = at == this.page.value ? 'current' : '';
"""


class Stepper(Displayable):
    """One page at a time in a trusted notebook, and all pages in a row anywhere else."""

    def __init__(self, name: str, steps: list[Step]) -> None:
        self.steps = steps
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, step by step: {', '.join(step.title for step in self.steps)}>"

    def to_html(self) -> str:
        """All pages in a row."""
        return markup.block("".join(self._pages()))

    @property
    def widget(self) -> Any:
        """For a layout of ipywidgets."""
        import ipywidgets

        return ipywidgets.HTML(self._with_buttons())

    def _pages(self) -> list[str]:
        return [f"<h4>{at}. {escape(step.title)}</h4>{step.html}" for at, step in enumerate(self.steps, 1)]

    def _with_buttons(self) -> str:
        moves = (
            f'<button type="button" onclick="form.page[+form.page.value + {by}]?.click()">{text}</button>'
            for text, by in (("Back", -1), ("Next", 1))
        )
        choices = (
            f'<label><input type="radio" name="page" value="{at}"{" checked" * (at == 0)}> '
            f"{escape(step.title)}</label> "
            for at, step in enumerate(self.steps)
        )
        pages = (
            f'<div class="{"current" * (at == 0)}">{page}</div>' for at, page in enumerate(self._pages())
        )
        # A form keeps its radio buttons apart from those of other cells.
        return markup.block(
            f'<style>{_STYLE}</style><form class="jointscope-steps" onchange="{escape(_ON_CHANGE)}">'
            f'<p style="display:none" {markup.KEEPS_ARROW_KEYS}>{"".join([*moves, *choices])}</p>'
            f"{''.join(pages)}</form>"
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"text/html": self._with_buttons(), "text/plain": repr(self)}
