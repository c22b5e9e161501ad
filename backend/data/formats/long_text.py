"""Plain text and Markdown: one long text, passed on in blocks."""

import re
from collections.abc import Iterator

from trainwright.backend.data.rows import Row, Source

_BLOCK_CHARACTERS = 1 << 16
# Tokenizers split before a lone space anyway, so a cut there changes no token.
_LAST_GAP = re.compile(r".*\S(?= \S)|.*\n", re.DOTALL)


def read_long_text(source: Source) -> Iterator[Row]:
    stream, line, rest, continues = source.text(), 1, "", False
    while text := rest + (fresh := stream.read(_BLOCK_CHARACTERS)):
        gap = _LAST_GAP.match(text) if len(fresh) == _BLOCK_CHARACTERS else None
        block, rest = (text[: gap.end()], text[gap.end() :]) if gap else (text, "")
        following = line + block.count("\n")
        source.lines_read = following - block.endswith("\n")
        yield Row(line, {"text": block}, continues, in_long_text=True)
        line, continues = following, True
