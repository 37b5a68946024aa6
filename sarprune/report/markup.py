"""Building HTML. A plain string is always escaped, so a file or class name stays text."""

import base64
from collections.abc import Iterable
from html import escape

VOID = {"img", "meta"}


class Html(str):
    """Markup that is ready for the page."""


def join(*parts: object) -> Html:
    """None is left out."""
    return Html("".join(p if isinstance(p, Html) else escape(str(p)) for p in parts if p is not None))


def tag(selector: str, *children: object, **attributes: object) -> Html:
    """`selector` is a name with its classes, as in `div.card.wide`. None leaves an attribute out."""
    name, *classes = selector.split(".")
    pairs = {"class": " ".join(classes) or None} | attributes
    written = "".join(f' {key}="{escape(str(value))}"' for key, value in pairs.items() if value is not None)
    return Html(f"<{name}{written}>" + ("" if name in VOID else f"{join(*children)}</{name}>"))


def picture(content: bytes, kind: str, alt: str) -> Html:
    return tag("img", alt=alt, src=f"data:image/{kind};base64,{base64.b64encode(content).decode()}")


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> Html:
    def row(name: str, cells: Iterable[object]) -> Html:
        return tag("tr", *(tag(name, "-" if cell is None else cell) for cell in cells))

    return tag("div.scroll", tag("table", row("th", header), *(row("td", cells) for cells in rows)))


def swatch(colour: str, text: str) -> Html:
    return tag("span.key", tag("i", style=f"background:{colour}"), text)
