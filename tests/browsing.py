"""A headless Chromium, and a JupyterLab on loopback for it to visit."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@contextmanager
def visit(browser, url, **options):
    """Fails if the page throws. A file gets no network, and must ask for none."""
    is_file = url.startswith("file:")
    with browser.new_context(offline=is_file, viewport={"width": 1300, "height": 900}, **options) as context:
        page, problems = context.new_page(), []
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        if is_file:
            page.on("pageerror", problems.append)
            page.on("console", lambda message: problems.append(message.text))
            page.on("request", lambda sent: sent.url.startswith((url, "blob:")) or problems.append(sent.url))
        page.goto(url)
        yield page
        assert not problems


@contextmanager
def jupyterlab(folder: Path):
    """Yields what gives the address of a notebook in `folder`."""
    home, token = folder / ".jupyter", secrets.token_hex(16)
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    # All cells must be in the page, and no prompt may lie over them.
    settings = {
        "notebook-extension/tracker": {"windowingMode": "none"},
        "apputils-extension/notification": {"fetchNews": "false"},
    }
    for name, values in settings.items():
        file = home / f"lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser"),
        f"--IdentityProvider.token={token}",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with (folder / "lab.log").open("w") as log:
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | dict.fromkeys(names, str(home)), stderr=log
        )
    try:
        while not (found := [each for each in home.glob("jpserver-*.json") if each.stat().st_size]):
            assert server.poll() is None, (folder / "lab.log").read_text()
            time.sleep(0.2)
        url = json.loads(found[0].read_text())["url"]
        yield lambda name: f"{url}doc/tree/{name}?token={token}"
    finally:
        server.terminate()
        server.wait()


def command(page, name, **arguments):
    page.evaluate(
        "([name, given]) => jupyterapp.commands.execute(name, given).then(() => 0)", [name, arguments]
    )


def run_all(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'",
        timeout=120_000,
    )
    command(page, "notebook:run-all-cells")


def tab(explorer, name):
    explorer.get_by_role("tab", name=name, exact=True).click()


def box(explorer, text):
    return explorer.locator(".canvas").get_by_role("button", name=text).first


def row(explorer, name):
    return explorer.locator(f'[data-row="{name}"] dd')
