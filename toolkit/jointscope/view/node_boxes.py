"""Finds the nodes in Graphviz's SVG, so that HTML can lay tooltips and outlines over its image."""

import re
from collections.abc import Iterator
from html import escape
from typing import NamedTuple
from xml.etree import ElementTree

_NUMBER = re.compile(r"-?[\d.]+")


class NodeBox(NamedTuple):
    name: str  # in the DOT text
    tooltip: str
    style: str  # CSS that places it, in percent of the image so that it scales with it


def node_boxes(svg: str) -> Iterator[NodeBox]:
    root = ElementTree.fromstring(svg)
    for graph in root.iterfind("{*}g[@class='graph']"):
        *_, width, height = _numbers(root.attrib["viewBox"])
        *_, shift_x, shift_y = _numbers(graph.attrib["transform"])
        for node in graph.iterfind("{*}g[@class='node']"):
            points = _numbers(" ".join(each.get("points") or each.get("d", "") for each in node.iter()))
            if not points:  # bare text
                continue
            xs = [(x + shift_x) / width for x in points[::2]]
            ys = [(y + shift_y) / height for y in points[1::2]]
            link = node.find(".//{*}a")
            yield NodeBox(
                node.findtext("{*}title", ""),
                "" if link is None else link.get("{http://www.w3.org/1999/xlink}title", "").strip(),
                placed(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)),
            )


def placed(left: float, top: float, width: float, height: float) -> str:
    return f"position:absolute;left:{left:.2%};top:{top:.2%};width:{width:.2%};height:{height:.2%}"


def tooltips(svg: str) -> str:
    """An overlay for `markup.image`. A browser shows no tooltips of an SVG that is inside an <img>."""
    boxes = (box for box in node_boxes(svg) if box.tooltip)
    return "".join(f'<span title="{escape(box.tooltip)}" style="{box.style}"></span>' for box in boxes)


def _numbers(text: str) -> list[float]:
    return list(map(float, _NUMBER.findall(text)))
