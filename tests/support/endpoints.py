"""Running the lines of a model card, with only the port changed."""

import contextlib
import io
import os
import re
import signal
import socket
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import httpx
from markdown_it import MarkdownIt

from support.commands import until


def lines_in(card):
    """Each engine's command and client, by its heading."""
    found, parts = {}, MarkdownIt().parse(card)
    for before, part in pairwise(parts):
        if before.type == "heading_open":
            title = part.content
        if part.info in ("sh", "py"):
            found.setdefault(title, []).append(part.content)
    return found


def _with_port(text, pattern, port):
    changed, count = re.subn(pattern, str(port), text)
    assert count == 1, text
    return changed


def shell(command, folder, programs, environment=os.environ, **options):
    path = os.pathsep.join([*map(str, programs), str(Path(sys.executable).parent), environment["PATH"]])
    return subprocess.Popen(["sh", "-c", command], cwd=folder, env={**environment, "PATH": path}, **options)


@contextlib.contextmanager
def listening(command, folder, log, programs=()):
    """Yields the port. `programs` are folders for the front of the PATH."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = _with_port(command, r"(?<=--host 127\.0\.0\.1 --port )\d+", port)
    with (
        log.open("w") as output,
        shell(command, folder, programs, stdout=output, stderr=output, start_new_session=True) as server,
    ):

        def is_ready():
            assert server.poll() is None, log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

        try:
            until(is_ready, seconds=600, pause=0.1)
            yield port
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def asked(client, port):
    """All that the client's code defines, and what it `printed`."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, patch.dict(os.environ, no_proxy="127.0.0.1"):
        exec(_with_port(client, r"(?<=http://127\.0\.0\.1:)\d+", port), names := {})
    names["client"].close()
    return names | {"printed": printed.getvalue()}
