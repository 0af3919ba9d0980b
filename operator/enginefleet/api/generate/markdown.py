"""Turns descriptions that were written for a terminal into Markdown for the pages in docs/reference/."""

import posixpath
import re

_CODE_OR_PAGE = re.compile(r"(`[^`]*`)|\bdocs/[\w/-]+\.md(?:#[\w-]+)?|<")


def with_links(text: str) -> str:
    """Returns the text as Markdown, in which each mention of a page, such as docs/install.md, is a link."""
    return _CODE_OR_PAGE.sub(_rendered, text)


def table_row(*cells: str) -> str:
    return "| " + " | ".join(with_links(cell).replace("|", "\\|") for cell in cells) + " |"


def _rendered(found: re.Match[str]) -> str:
    if found[1]:
        return found[1]
    return "&lt;" if found[0] == "<" else f"[{found[0]}]({posixpath.relpath(found[0], 'docs/reference')})"
