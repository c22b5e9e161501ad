"""Text files as editors and spreadsheets really save them."""

import codecs
import io
import re
from typing import IO

WINDOWS = "Windows-1252"

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\x01-\x08\ufffd]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# What Cyrillic, Greek, East Asian, DOS and Mac encodings turn into when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    "[\xc0-\xff]{4}|[\xa1-\xff]{6}|[\u0192\u02c6]|[a-z][\u017d\u0160\u0152\u0178\u2021\u2030\u201a\u201e\u2039]"
)


class TextError(ValueError):
    """Bytes that are not text in any encoding that can be told. The message names the line."""


def _unicode_form(head: bytes) -> str:
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    # Fixed-width exports leave a NUL here and there in what is otherwise text.
    if (even or odd) and (even + odd > len(head) // 4 or _NOT_TEXT.search(head.decode(errors="replace")[:-1])):
        raise TextError("line 1 is binary data, not text")
    return "utf-8-sig"


class TextStream:
    """Unicode in any form, or else Windows-1252, with every line ending as a newline.

    The first text outside ASCII decides between UTF-8 and Windows-1252, so that no file is scanned before it is read.
    """

    def __init__(self, raw: IO[bytes]) -> None:
        form = _unicode_form(raw.read(512))
        raw.seek(0)
        self._text = io.TextIOWrapper(raw, form, errors="surrogateescape")
        self.encoding: str | None = None
        """None for as long as all of it has been ASCII."""
        self.line = 1
        """Where the next read begins."""

    def read(self, most: int = -1) -> str:
        return self._next(most, whole_line=False)

    def readline(self, most: int) -> str:
        return self._next(most, whole_line=True)

    def _next(self, most: int, whole_line: bool) -> str:
        try:
            text = self._text.readline(most) if whole_line else self._text.read(most)
        except UnicodeError:
            raise TextError(f"line {self.line} or a later one is not whole {self._text.encoding.upper()}") from None
        if not text.isascii():
            text = self._settled(text)
        self.line += text.count("\n")
        return text

    def _settled(self, text: str) -> str:
        stray, proper = _UNDECODED.search(text), _DECODED.search(text)
        self.encoding = self.encoding or ("Unicode" if proper else WINDOWS)
        if self.encoding != WINDOWS:
            if stray:
                raise self._fault(text, stray.start(), "is not UTF-8 text, though other parts of the file are")
            return text
        if proper and not stray:
            raise self._fault(text, proper.start(), f"is UTF-8, though earlier parts of the file are {WINDOWS}")
        text = text.encode(errors="surrogateescape").decode("cp1252", errors="surrogateescape")
        if odd := _UNDECODED.search(text) or _NOT_WESTERN.search(text):
            raise self._fault(text, odd.start(), f"is neither UTF-8 nor {WINDOWS} text")
        return text

    def _fault(self, text: str, position: int, cause: str) -> TextError:
        line = self.line + text.count("\n", 0, position)
        return TextError(f"line {line} {cause}")


def likely_slip(line: str) -> str | None:
    """Why a parser may have stopped at this line, where its own message would not say so."""
    if line.lstrip().startswith("```"):
        return "this is a Markdown fence. Remove it, and its partner"
    if line.lstrip().startswith(("//", "/*", "#")):
        return "this is a comment, which the format does not allow. Remove it"
    if re.search(r"(^|[:=,])[ \t]*\xa0", line):
        return "it has a no-break space, as text copied from a web page does. Type a plain space in its place"
    if re.search(r"(^|[:=,{\[])\s*[\u201c\u201d]", line):
        return "it has curly quotes, as a word processor writes them. Type straight ones in their place"
    return None


def decode(content: bytes) -> str:
    return TextStream(io.BytesIO(content)).read()
