"""Bytes -> text, in the encodings that editors and spreadsheets save."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from ftrun.data.readers.rows import MAX_ROW_SIZE, TOO_LARGE, BadFile, BadRow, byte_size
from ftrun.errors import UserError

PIECE = 2**20
BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
UNDECODED = re.compile("[\udc80-\udcff]")
DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has no long runs of accented letters, nor these signs in a word. Other code pages look like that.
NOT_WESTERN = re.compile(r"[À-ÿ]{4}|[^\x00-\x7f]{6}|[a-z][\u201aƒ†‡\u02c6‰ŠŽŸ¤¥¦³¹][a-z]|[a-z][ŠŽ\u201a]|[\x80-\x9f]")
WINDOWS_1252 = "was read as Windows-1252, as it is not UTF-8"


def encoding_of(head: bytes) -> str:
    for mark, name in BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return name
    even, odd = head[:512:2].count(0), head[1:512:2].count(0)
    if max(even, odd) > len(head[:512]) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def pieces_of(stream: IO[bytes], notes: set[str]) -> Iterator[str]:
    """The text, in pieces that end at a line's end or after PIECE characters. Every line ends in \\n.

    A stray byte in a UTF-8 file stays in the text as a surrogate, so that only its row is refused.
    """
    encoding = encoding_of(stream.read(512))
    stream.seek(0)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(stream, encoding=encoding, errors=errors)
    is_unicode, is_western, line = encoding != "utf-8", False, 1
    try:
        while piece := text.readline(PIECE):
            if not piece.isascii():
                # Files joined with `cat` have a byte order mark in the middle.
                piece = piece.removeprefix("\ufeff")
                if not is_unicode and UNDECODED.search(piece) and (is_western or not _mostly_decoded(piece)):
                    piece, is_western = _as_western(piece, line), True
                    notes.add(WINDOWS_1252)
                elif not is_western:
                    is_unicode = True
            yield piece
            line += piece.endswith("\n")
    except UnicodeDecodeError:
        raise BadFile(f"the file begins as {encoding} but does not go on so.\nSave it again, as UTF-8", line) from None


def _mostly_decoded(piece: str) -> bool:
    return len(DECODED.findall(piece)) >= len(UNDECODED.findall(piece))


def _as_western(piece: str, line: int) -> str:
    raw = piece.encode(errors="surrogateescape")
    text = raw.decode("cp1252", errors="replace")
    if "\ufffd" in text or NOT_WESTERN.search(text):
        raise BadFile("the file's encoding is not UTF-8, UTF-16 or Windows-1252.\nSave it as UTF-8", line)
    return text


def lines_of(pieces: Iterable[str]) -> Iterator[str | BadRow]:
    """Whole lines. One that is too large is refused as soon as that is known, and never held in memory."""
    held: list[str] = []
    size = 0
    for piece in pieces:
        ended = piece.endswith("\n")
        if ended and not size:
            yield piece
            continue
        if size <= MAX_ROW_SIZE:
            held.append(piece)
            size += byte_size(piece) - ended
            if size > MAX_ROW_SIZE:
                held = []
                yield BadRow(TOO_LARGE)
        if ended:
            if held:
                yield "".join(held)
            held, size = [], 0
    if held:
        yield "".join(held)


def read_text(path: str) -> str:
    """A prompt or template file, less the line break that editors add at its end."""
    try:
        with Path(path).open("rb") as stream:
            text = "".join(pieces_of(stream, set()))
    except BadFile as problem:
        raise UserError(f"{path}: {problem}.") from None
    if UNDECODED.search(text):
        raise UserError(f"{path} holds bytes that are not text.\nSave it as UTF-8.")
    return text.removesuffix("\n")
