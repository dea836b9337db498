"""Builds HTML and SVG as a tree, so that no text can become markup."""

from typing import Iterable, Tuple, Union
from xml.etree.ElementTree import Element

from din_parallel.bench.reports import runs
from din_parallel.bench.reports.wording import visible


def tag(selector: str, *children: Union[str, Element, None], **attributes: object) -> Element:
    """An element: `tag("p.note", "text", aria_label="x")`. A child of `None` is left out."""
    name, _, classes = selector.partition(".")
    element = Element(name, {"class": classes.replace(".", " ")} if classes else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), visible(str(value)))
    for item in children:
        if isinstance(item, Element):
            element.append(item)
        elif item and len(element):
            element[-1].tail = (element[-1].tail or "") + visible(item)
        elif item:
            element.text = (element.text or "") + visible(item)
    return element


def share(fraction: float) -> str:
    """A position in percent, which lets a chart fit any screen without shrinking its text."""
    return f"{100 * fraction:.2f}%"


def run_name(run: dict) -> Element:
    marks = (tag(f"span.mark.{mark}", mark) for mark in runs.marks(run))
    return tag("span.name", tag("bdi", run["name"]), " ", *marks)


def legend(entries: Iterable[Tuple[Element, str]]) -> Element:
    """Each entry is a drawing of 28 by 14 pixels and its meaning."""
    items = (
        tag("li", tag("svg", drawing, width=28, height=14, aria_hidden="true"), tag("span", text))
        for drawing, text in entries
    )
    return tag("ul.legend", *items)
