"""The Log tab."""

import os
from typing import Any

from trainwright.webui import queries
from trainwright.webui.pages.run.reading import Reading

_LOG_BYTES = 1 << 15


def tab(run: Reading) -> dict[str, Any]:
    """A window of whole lines, which follows the log's end unless the address says where it stops."""
    with run.workspace.open_log(run.info.id) as file:
        size = file.seek(0, os.SEEK_END)
        end = min(size, max(_LOG_BYTES, queries.whole(run.query, "until", size)))
        start = file.seek(max(0, end - _LOG_BYTES))
        start += len(file.readline(_LOG_BYTES // 4)) if start else 0
        text = file.read(end - start) + (file.readline(_LOG_BYTES // 4) if end < size else b"")
    return {"log": text.decode(errors="replace"), "start": start, "end": end, "size": size, "window": _LOG_BYTES}
