"""Builds HTML and SVG as trees. A string can only become text, so no name can become markup."""

from collections.abc import Iterable
from typing import TypeAlias
from xml.etree.ElementTree import Element

Content: TypeAlias = "Element | str | Iterable[Content] | None"


def printable(text: str) -> str:
    """Spells out the characters that XML forbids, or that would steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """An element. `class_` and `font_size` stand for `class` and `font-size`; None is left out."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            text = f"{value:.6g}" if isinstance(value, float) else printable(str(value))
            element.set(key.rstrip("_").replace("_", "-"), text)
    _append(element, content)
    return element


def _append(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str) and len(element):
        element[-1].tail = (element[-1].tail or "") + printable(content)
    elif isinstance(content, str):
        element.text = (element.text or "") + printable(content)
    elif content is not None:
        for part in content:
            _append(element, part)


def shorten(text: str, most: int) -> str:
    """For a picture, in which text does not wrap."""
    return text if len(text) <= most else f"{text[: most - 1]}\u2026"
