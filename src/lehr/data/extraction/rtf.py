"""The text of an RTF file, by anydoc, which follows its code pages, fields, tables and equations."""

import re
from collections.abc import Iterable
from typing import Any

import anydoc

from lehr.data.extraction import markup

# anydoc reports only three of a run's properties. So those that change a text's meaning are renamed as these three:
# what is deleted or hidden as struck through, a superscript as bold, and a subscript as italic.
_RENAMED = {
    b"deleted": rb"\strike",
    b"v": rb"\strike",
    b"super": rb"\i0\b",
    b"sub": rb"\b0\i",
    b"nosupersub": rb"\b0\i0",
    **dict.fromkeys((b"b", b"i", b"ab", b"ai"), rb"\ulnone"),
}
_CONTROL_WORD = re.compile(rb"\\\\|\\(%b)(?![a-zA-Z])" % b"|".join(_RENAMED))
_DROP_CAP = re.compile(rb"(\\dropcapli\d.{0,1000}?)\\par(?![a-z])", re.DOTALL)
# Ruby is a field with no result, whose instruction has the reading and then the word: EQ \o\ad(\s\up 9(READING),WORD).
_RUBY = re.compile(rb"\{\\field\s*\{\\\*\\fldinst[^(]{0,2000}?\\\\o\\\\a.\(\\\\s\\\\up[^)]*\)[^,;]*[,;]([^)]*)\)")


def rtf_text(content: bytes) -> str:
    """Return an RTF file's body, and then its notes."""
    source = content.strip(b"\0 \r\n").removeprefix(b"\xef\xbb\xbf")
    if not source.startswith(rb"{\rtf"):
        raise ValueError("it does not start as RTF does")
    if not source.endswith(b"}"):
        raise ValueError("it is cut short")
    source = _CONTROL_WORD.sub(lambda word: _RENAMED.get(word[1], word[0]), source)
    source = _DROP_CAP.sub(rb"\1\\ulnone", source)
    source = _RUBY.sub(lambda field: b"{%b}%b" % (re.sub(rb"(?<!\\')[{}]", b" ", field[1]), field[0]), source)
    try:
        document = anydoc.to_document(source, "rtf")
    except anydoc.ResourceLimitError:
        raise MemoryError from None
    except anydoc.ConvertError as error:
        raise ValueError(str(error)) from None
    return markup.plain_text(_blocks(document.blocks) + "".join(_blocks(note.blocks) for note in document.notes))


def _blocks(blocks: Iterable[Any]) -> str:
    return "".join(map(_block, blocks))


def _block(block: Any) -> str:
    if block.kind == "table":
        rows = [[_blocks(slot.cell.blocks) for slot in slots if slot.cell] for slots in block.table.grid]
        return markup.block("".join(markup.row("".join(map(markup.cell, cells))) for cells in rows))
    if block.kind == "list":
        return "".join(_blocks(item.blocks) for item in block.list.items)
    return markup.paragraph(_blocks(block.blocks or []) + _inline(block))


def _inline(node: Any) -> str:
    if node.kind == "math":
        return f"${node.text}$"
    if node.kind == "line_break":
        return markup.LINE_BREAK
    if node.kind != "text":
        return node.text or "".join(map(_inline, node.content or []))
    if node.style.strike:
        return ""
    return (
        markup.raised(node.text) if node.style.bold else markup.lowered(node.text) if node.style.italic else node.text
    )
