"""Puts the files of web/ together as one ES module, and that into a page."""

import base64
import functools
import hashlib
import json
from html import escape
from pathlib import Path

from jointscope.model.records import Run
from jointscope.view import summary
from jointscope.view.explorer.run_data import first_part, rest

_WEB = Path(__file__).with_name("web")
_START = """
const find = (selector) => document.querySelector(selector);
await (await mount(find("main"), find("#first").text, true)).receive(find("#rest").text);
"""


@functools.cache
def module() -> str:
    """The files share one scope. None runs another's code while it loads, so their order is free."""
    style = json.dumps((_WEB / "style.css").read_text("utf-8"))
    return "\n".join(
        [f"const STYLE = {style};", *(path.read_text("utf-8") for path in sorted(_WEB.glob("*.js")))]
    )


def as_html(run: Run) -> str:
    script = module() + _START
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # The page can load nothing, and run nothing but that script.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width">
<title>jointscope: {escape(summary.headline(run))}</title>
<body style="margin:0">
<noscript>{summary.as_html(run)}</noscript>
<main></main>
<script type="text/plain" id="first">{first_part(run)}</script>
<script type="text/plain" id="rest">{rest(run)}</script>
<script type="module">{script}</script>
</html>
"""
