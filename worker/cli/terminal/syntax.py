"""Parses Markdown with markdown-it, and departs from CommonMark where that would lose what a model wrote."""

import re
from collections.abc import Callable

from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from worker._util.terminal_text import printable

_BlockRule = Callable[[StateBlock, int, int, bool], bool]

_MAX_LEVELS = 12
"""A quote is one level, and a list is two. markdown-it drops all that lies deeper than 20."""
_OPERATOR = re.compile(r"(?<=[a-z\d)])(\*(?=[a-z\d(])|\*\*(?=\d))", re.IGNORECASE)
_BARE_MARKER = re.compile(r"\s*([-*+]|\d+[.)])\s*")
_ROW_OPENING = re.compile(r"[\s>]*\|?")
_PIPE = re.compile(r"(?<!\\)\|")
_INNER_PIPE = re.compile(r"(?<!\\)\|(?!\s*$)")
_CODE = re.compile(r"`[^`]+`")
_BREAK_TAG = re.compile(r"<br ?/?>", re.IGNORECASE)


def _operator(state: StateInline, silent: bool) -> bool:
    """Keeps the stars of `17*23 and 2*4`, which CommonMark would take for emphasis, and drop."""
    found = _OPERATOR.match(state.src, state.pos)
    if found is None:
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _unless_lossy(rule: _BlockRule) -> _BlockRule:
    """The rule for a list or a quote, except that deep nesting and an answer of just `42.` stay text."""

    def careful_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
        is_bare = _BARE_MARKER.fullmatch(state.src, state.bMarks[start], state.eMarks[start])
        is_too_deep = state.level >= _MAX_LEVELS and state.sCount[start] >= state.blkIndent
        return not (is_bare or is_too_deep) and rule(state, start, end, silent)

    return careful_rule


# rich would drop HTML, and with it the `<String>` of `List<String>`. It would also drop an image's address.
_PARSER = MarkdownIt("commonmark", {"html": False})
_PARSER.enable(["strikethrough", "table"]).disable(["reference", "image"])
_PARSER.inline.ruler.before("emphasis", "operator", _operator)
_PARSER.block.ruler.at("list", _unless_lossy(rules_block.list_block), {"alt": ["paragraph", "blockquote"]})
_PARSER.block.ruler.at(
    "blockquote", _unless_lossy(rules_block.blockquote), {"alt": ["paragraph", "blockquote", "list"]}
)


def parse(text: str) -> list[Token]:
    """The tokens to draw. Lines stay lines, as people expect of a chat."""
    blocks = _PARSER.parse(text)
    mended = _with_mended_rows(text, blocks)
    if mended != text:
        blocks = _PARSER.parse(mended)
    for index, block in enumerate(blocks):
        is_cell = blocks[index - 1].type in ("th_open", "td_open")
        for token in block.children or ():
            token.content = printable(token.content)  # The parser decodes the `%1b` in a link's text.
            if token.type == "softbreak":
                token.type = "hardbreak"
            elif token.type == "text" and is_cell:
                token.content = _BREAK_TAG.sub("\n", token.content)
    return blocks


def _with_mended_rows(text: str, blocks: list[Token]) -> str:
    lines, columns = text.split("\n"), 0
    for token in blocks:
        if token.type == "table_open":
            columns = 0
        elif token.type == "th_open":
            columns += 1
        elif token.type == "tr_open" and token.map and columns:
            lines[token.map[0]] = _mend_row(lines[token.map[0]], columns)
    return "\n".join(lines)


def _mend_row(line: str, columns: int) -> str:
    """Escape pipes in a row that has too many cells: first those in code, and then the last ones."""
    row = _ROW_OPENING.sub("", line, count=1)
    if len(_INNER_PIPE.findall(row)) < columns:
        return line
    opening = line.removesuffix(row)
    cells = _INNER_PIPE.split(_CODE.sub(lambda code: _PIPE.sub(r"\\|", code[0]), row))
    cells[columns - 1 :] = ["\\|".join(cells[columns - 1 :])]
    return opening + "|".join(cells)


def split_finished(text: str) -> tuple[str, str]:
    """Part a text into the blocks that more text cannot change, and the rest.

    A block is finished once a whole line has begun another. Half a line could yet join it, as the `2` of
    `2. Next` does.
    """
    lines = text.split("\n")
    tokens = _PARSER.parse("\n".join(lines[:-1]))
    start = max((token.map[0] for token in tokens if token.level == 0 and token.map), default=0)
    return "\n".join(lines[:start]), "\n".join(lines[start:])
