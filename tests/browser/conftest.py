from contextlib import ExitStack

import pytest

import jointscope as js
from browsing import visit
from exploring import recorded


@pytest.fixture
def explore(browser, tmp_path):
    """Exports a run, or the recording of that name, and gives its explorer once all of it has loaded."""

    def opened(run, fragment="", **options):
        (js.load(recorded(run)) if isinstance(run, str) else run).to_html(tmp_path / "run.html")
        page = pages.enter_context(visit(browser, (tmp_path / "run.html").as_uri(), **options))
        if fragment:
            page.evaluate("fragment => { location.hash = fragment; }", fragment)
            page.reload()
        return page.locator(".explorer:not([aria-busy])")

    with ExitStack() as pages:
        yield opened
