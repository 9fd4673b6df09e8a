"""Pages to step through: a widget in a live notebook, and all of them in a row anywhere else."""

import functools
from html import escape
from typing import Any

from jointscope.view import markup
from jointscope.view.function_steps import Step
from jointscope.view.shown import Shown


class Stepper(Shown):
    def __init__(self, name: str, steps: list[Step]) -> None:
        self.steps = steps
        self._name = name

    def __repr__(self) -> str:
        return f"<{self._name}, step by step: {', '.join(step.title for step in self.steps)}>"

    def to_html(self) -> str:
        pages = (f"<h4>{at}. {escape(step.title)}</h4>{step.html}" for at, step in enumerate(self.steps, 1))
        return markup.block("".join(pages))

    @functools.cached_property
    def widget(self) -> Any:
        import ipywidgets

        titles = [f"{at}. {step.title}" for at, step in enumerate(self.steps, 1)]
        chooser = ipywidgets.ToggleButtons(options=titles, style={"button_width": "auto"})
        pages = ipywidgets.Stack(
            [ipywidgets.HTML(markup.block(step.html)) for step in self.steps], selected_index=0
        )
        ipywidgets.link((chooser, "index"), (pages, "selected_index"))

        def button(text: str, move: int) -> Any:
            made = ipywidgets.Button(description=text, layout={"width": "auto"})
            made.on_click(
                lambda _: setattr(chooser, "index", min(max(chooser.index + move, 0), len(titles) - 1))
            )
            return made

        return ipywidgets.VBox([ipywidgets.HBox([button("Back", -1), button("Next", 1), chooser]), pages])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {**self.widget._repr_mimebundle_(), "text/html": self.to_html(), "text/plain": repr(self)}
