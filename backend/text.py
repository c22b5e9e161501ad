"""Text files as editors and spreadsheets really save them."""

import codecs
import io
import re
from itertools import dropwhile, islice
from typing import IO

_WESTERN = "Windows-1252"
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_WESTERN_LEAD = 0.2
"""Added to chardet's confidence where there is one kind of accent: "£5" fits a dozen code pages about equally well."""
_HEAD_BYTES = 512
_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 16
_EXAMPLES = 2
_PASSAGE = re.compile(rb".{1,80}[0-\xff]*\n?")
"""It ends before a byte below "0", which is never part of a character of several bytes."""
_ASCII = bytes(range(128))
_ACCENT = re.compile("[^\x00-\x7f]")
_UNDECODED = re.compile("[\udc80-\udcff]")


class TextError(ValueError):
    """Bytes that are not text in the encoding that was given or detected. The message names the line."""


def is_encoding(name: str) -> bool:
    try:
        b"text".decode(name, "ignore")
    except (LookupError, ValueError):
        return False
    return True


def _is_unicode(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith(("utf-8", "utf-16", "utf-32"))


def _detect(sample: bytes) -> str | None:
    """None for binary data."""
    import chardet

    era = chardet.EncodingEra.ALL ^ chardet.EncodingEra.MAINFRAME
    guesses = chardet.detect_all(sample, ignore_threshold=True, encoding_era=era, prefer_superset=True)
    lead = _WESTERN_LEAD / max(1, len(set(sample.translate(None, _ASCII))))
    return max(guesses, key=lambda each: each["confidence"] + lead * (each["encoding"] == _WESTERN))["encoding"]


def _accented_passages(raw: IO[bytes]) -> list[bytes]:
    """chardet judges by the start of what it is given, where a file may have nothing but ASCII."""
    raw.seek(0)
    blocks = dropwhile(bytes.isascii, iter(lambda: raw.read(_BLOCK_BYTES), b""))
    return [found[0] for found in _PASSAGE.finditer(b"".join(islice(blocks, 2))) if not found[0].isascii()]


def _is_mostly_utf8(content: bytes) -> bool:
    text = content.decode(errors="surrogateescape")
    return 2 * len(_UNDECODED.findall(text)) <= len(_ACCENT.findall(text))


def _is_garbled_utf8(line: str, encoding: str) -> bool:
    """Whether this is what a one-byte encoding makes of UTF-8. A pair of odd characters may be so by chance."""
    try:
        content = line.encode(encoding)
        meant = content.decode()
        return len(meant) < len(line) == len(content) and (len(line) - len(meant) > 2 or bool(meant.encode(encoding)))
    except UnicodeError:
        return False


class TextStream:
    """With every line ending as a newline.

    Without an `encoding`, it is UTF-8 until a byte says otherwise, so that no file is scanned before it is read.
    """

    def __init__(self, raw: IO[bytes], encoding: str | None = None) -> None:
        self._raw, self._chosen = raw, encoding
        self.characters_read = 0
        self.line = 1
        """Where the next read begins."""
        self.examples: dict[int, str] = {}
        """By line, the first passage that goes beyond ASCII, and the next to show other letters."""
        self.utf8_line: int | None = None
        """The first that looks like UTF-8, in a file that is read as something else."""
        head = raw.read(_HEAD_BYTES)
        marked = head.startswith((codecs.BOM_UTF8, *_WIDE_MARKS))
        if encoding and marked and not _is_unicode(encoding):
            raise TextError(f"line 1 has Unicode's byte-order mark, so it is not {encoding} text")
        if not encoding and (b"\0" in head or head.startswith(_WIDE_MARKS)):
            found = _detect(head)
            # Fixed-width exports leave a NUL here and there in what is otherwise text.
            if not found and (head.count(0) > len(head) // 4 or not _is_mostly_utf8(head)):
                raise TextError("line 1 is binary data, not text")
            encoding = found if found and found.upper().startswith(("UTF-16", "UTF-32")) else None
        self._settled = marked or bool(encoding)
        self._open(encoding or "UTF-8")

    def _open(self, encoding: str) -> None:
        self._raw.seek(0)
        self.encoding = encoding
        self._text = io.TextIOWrapper(self._raw, encoding, errors="surrogateescape")

    def read(self, most: int = -1) -> str:
        text = self._decoded(most)
        if not self.characters_read and text.startswith("\ufeff"):
            text = text[1:] + self._decoded(1)
        if not text.isascii():
            if not self._settled and _UNDECODED.search(text):
                text = self._in_another_encoding(most) or text
            self._settled = True
            self._examine(text)
        self.characters_read += len(text)
        self.line += text.count("\n")
        return text

    def _decoded(self, most: int) -> str:
        try:
            return self._text.read(most)
        except UnicodeError:
            raise TextError(f"line {self.line} or a later one is not {self.encoding} text") from None

    def _in_another_encoding(self, most: int) -> str | None:
        """None for damaged UTF-8, of which any code page would garble the rest. All that was read so far is ASCII."""
        passages = _accented_passages(self._raw)
        if _is_mostly_utf8(b"".join(passages)[:_SAMPLE_BYTES]):
            return None
        # A thousand rows with one and the same accent must not crowd out those that tell the encoding.
        varied = {passage.translate(None, _ASCII): passage for passage in passages}
        self._text.detach()
        self._open(_detect(b"".join(varied.values())) or _WESTERN)
        for done in range(0, self.characters_read, _BLOCK_BYTES):
            self._decoded(min(_BLOCK_BYTES, self.characters_read - done))
        return self._decoded(most)

    def _examine(self, text: str) -> None:
        if stray := _UNDECODED.search(text):
            line = self.line + text.count("\n", 0, stray.start())
            raise TextError(f"line {line} is not {self.encoding} text{'' if self._chosen else ', unlike the rest'}")
        if _is_unicode(self.encoding):
            return
        for number, passage in enumerate(text.split("\n"), self.line):
            if len(self.examples) < _EXAMPLES and not passage.isascii():
                self._keep_if_new(number, passage)
            if not (self.utf8_line or passage.isascii()) and _is_garbled_utf8(passage, self.encoding):
                self.utf8_line = number

    def _keep_if_new(self, line: int, passage: str) -> None:
        """The first accent may be one that many encodings share, and so look right in the wrong one."""
        shown = "".join(self.examples.values())
        for accent in _ACCENT.finditer(passage):
            if not shown or (accent[0].isalpha() and accent[0] not in shown):
                self.examples.setdefault(line, passage[max(0, accent.start() - 30) :][:80])
                return

    def refuse_if_mixed(self) -> None:
        if self.utf8_line and not self._chosen:
            raise TextError(f"line {self.utf8_line} is UTF-8, though other lines are {self.encoding}")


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
    stream = TextStream(io.BytesIO(content))
    text = stream.read()
    stream.refuse_if_mixed()
    return text
