"""What the tests of the explorer share."""

from pathlib import Path

ROOT = Path(__file__).parents[1]


def recorded(name):
    return ROOT / f"notebooks/recorded/{name}.json.gz"


def select(explorer, words):
    explorer.get_by_label("Search").fill(words)
    explorer.get_by_label("Search").press("Enter")


def press_button(explorer, name):
    explorer.get_by_role("button", name=name, exact=True).click()
