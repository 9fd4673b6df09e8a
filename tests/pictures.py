"""Reads back what a matplotlib picture shows."""

import html
import io
import re

from matplotlib.colors import to_rgb
from matplotlib.image import imread


def texts(picture):
    """Matplotlib draws text as outlines, and puts the text itself in a comment before them."""
    return [html.unescape(each) for each in re.findall(r"<!-- (.*?) -->", picture.svg)]


def share_of_colour(picture, colour):
    """The share of the PNG's pixels that have `colour`."""
    pixels = imread(io.BytesIO(picture.png))[..., :3]
    return (abs(pixels - to_rgb(colour)).max(-1) < 0.01).mean()
