"""The examples in the public docstrings run, and the links in the documentation lead somewhere."""

import doctest
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jointscope as js

ROOT = Path(__file__).parents[2]
FUNCTIONS = [name for name in js.__all__ if inspect.isfunction(getattr(js, name))]
DOCUMENTS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("notebooks/*.ipynb"))]
API_SOURCES = sorted(ROOT.glob("toolkit/jointscope/api/*.py"))


def docstring(name):
    return inspect.getdoc(getattr(js, name)) or ""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_has_an_example_that_uses_it(name):
    examples = doctest.DocTestParser().get_examples(docstring(name))
    assert any(re.search(rf"\bjs\.{name}\b", example.source) for example in examples)
    assert any(example.want for example in examples)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] if name == "graphed" else []) for name in FUNCTIONS]
)
def test_a_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "load_ipython_extension":  # its IPython shell would take over this process's __main__
        Path("example.txt").write_text(docstring(name))
        monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
        subprocess.run([sys.executable, "-m", "doctest", "example.txt"], check=True)
    else:
        test = doctest.DocTestParser().get_doctest(docstring(name), {"__name__": "example"}, name, None, 0)
        # Dynamo puts names into the example's globals, and expects to find them there when it cleans up.
        failed, attempted = doctest.DocTestRunner(verbose=False).run(test, clear_globs=False)
        assert attempted
        assert not failed


def prose(path):
    """The text of a page, or of a notebook's markdown cells, without fenced code."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"(?ms)^```.*?^```", "", text)


def anchors(path):
    """The ids that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: path.name)
def test_relative_links_and_their_anchors_exist(path):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(path)):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_pages_that_are_mentioned_exist():
    mentions = {
        (path.name, page)
        for path in (*DOCUMENTS, *API_SOURCES)
        for page in re.findall(r"docs/[\w-]+\.md", prose(path))
    }
    assert mentions
    assert not [(name, page) for name, page in mentions if not (ROOT / page).exists()]
