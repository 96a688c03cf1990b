"""An answer's Markdown as a tree for the page to draw. No part of it is ever read as HTML."""

import re
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from markdown_it.rules_block import StateBlock
    from markdown_it.token import Token

LONGEST_PARSED = 200_000
_DEEPEST, _MOST_BLOCKS = 40, 50_000
_LINE_BREAK = re.compile(r"\r\n?|\n")
_SIGN = re.compile(r"[^\s|:>\\-]")
"""What is no part of a table's frame."""
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


class Node(msgspec.Struct, omit_defaults=True):
    tag: str
    children: "list[Node | str]" = []
    href: str | None = None
    align: str | None = None
    start: int | None = None


class _TooMuch(Exception):
    """A short text can stand for a vast tree, as in ragged tables."""


def parsed(text: str) -> list[Node | str]:
    """What can't be shown whole and quickly as Markdown is shown as it was written."""
    from markdown_it import MarkdownIt

    if _is_json(text):
        return [Node("pre", [text])]
    if len(text) <= LONGEST_PARSED:
        # A reference is not drawn, so a footnote or a list of sources would vanish.
        parser = MarkdownIt("js-default", {"html": False}).disable("reference")
        parser.block.ruler.before("table", "bound", _check_size)
        try:
            if len(blocks := parser.parse(text)) <= _MOST_BLOCKS:
                return _Tree().of(_with_tables_whole(blocks, _LINE_BREAK.split(text)))
        except (_TooMuch, RecursionError):
            pass
    return [Node("p", [text])]


class _Tree:
    def __init__(self) -> None:
        self._open = [Node("")]
        self._headings: list[str] = []

    def of(self, tokens: "list[Token]") -> list[Node | str]:
        for token in tokens:
            siblings = self._open[-1].children
            if token.hidden:  # The paragraphs of a tight list.
                continue
            if token.nesting > 0:
                siblings.append(node := self._opened(token))
                self._open.append(node)
            elif token.nesting < 0:
                self._open.pop()
            elif token.type == "inline":
                self.of(token.children or [])
            else:
                siblings.append(self._leaf(token))
            if len(self._open) > _DEEPEST:
                raise _TooMuch
        return self._open[0].children

    def _opened(self, token: "Token") -> Node:
        if token.type == "link_open":
            return _link(str(token.attrs["href"]))
        if token.type == "heading_open":
            # They rank below the card's own heading, and skip no level.
            self._headings = [*(tag for tag in self._headings if tag < token.tag), token.tag]
            return Node(f"h{min(2 + len(self._headings), 6)}")
        align = str(token.attrs.get("style", "")).removeprefix("text-align:")
        start = token.attrs.get("start")
        return Node(token.tag, align=align or None, start=None if start is None else int(start))

    def _leaf(self, token: "Token") -> Node | str:
        match token.type:
            case "fence" | "code_block":
                return Node("pre", [token.content])
            case "code_inline":
                return Node("code", [token.content])
            case "softbreak" | "hardbreak":
                return "\n"
            case "hr":
                return Node("hr")
            case "image":
                label = f"[Image: {token.content or token.attrs['src']}]"
                if any(node.href for node in self._open):
                    return label
                return msgspec.structs.replace(_link(str(token.attrs["src"])), children=[label])
        return token.content


def _with_tables_whole(tokens: "list[Token]", lines: list[str]) -> "list[Token]":
    """A table drops the cells that its heading lacks, such as the rest of `ls | wc`. One that would
    is shown as it was written.
    """
    kept: list[Token] = []
    for token in tokens:
        kept.append(token)
        if token.type == "table_open":
            start, (first, end) = len(kept) - 1, token.map or (0, 0)
        elif token.type == "table_close":
            cells = "".join(each.content for each in kept[start:])
            if len(_SIGN.findall(cells)) < len(_SIGN.findall("".join(lines[first:end]))):
                source = "\n".join(lines[first:end])
                kept[start:] = [token.copy(type="code_block", nesting=0, content=source)]
    return kept


def _check_size(state: "StateBlock", start: int, end: int, silent: bool) -> bool:
    if len(state.tokens) > _MOST_BLOCKS:
        raise _TooMuch
    return False


def _link(address: str) -> Node:
    return Node("a", href=address) if _SAFE_LINK.match(address) else Node("span")


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return text.lstrip().startswith(("{", "["))
