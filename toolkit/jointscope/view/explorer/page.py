"""Embeds the ES modules of web/ in one script for the widget, or in a standalone HTML page."""

import base64
import hashlib
import json
from html import escape
from pathlib import Path

from jointscope.model.records import Run
from jointscope.view import summary
from jointscope.view.explorer.run_data import first_part, packed, rest

_WEB = Path(__file__).with_name("web")


def script(start: str) -> str:
    """A module that imports web/app.js and exports what its function `start` returns."""
    files = {f"./{path.name}": path.read_text("utf-8") for path in sorted(_WEB.glob("*.js"))}
    loader = files.pop("./loader.js")
    css = json.dumps((_WEB / "style.css").read_text("utf-8"))
    return f'{loader}export default (await importFromText({json.dumps(files)}, "./app.js")).{start}({css});'


def as_html(run: Run) -> str:
    module = script("page")
    digest = base64.b64encode(hashlib.sha256(module.encode()).digest()).decode()
    # No network, and no script but that one and the blob: modules that only a running script can create.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}' blob:"
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width">
<title>jointscope: {escape(summary.headline(run))}</title>
<body style="margin:0">
<noscript>{summary.as_html(run)}</noscript>
<main></main>
<script type="text/plain" id="first">{packed(first_part, run)}</script>
<script type="text/plain" id="rest">{packed(rest, run)}</script>
<script type="module">{module}</script>
</html>
"""
