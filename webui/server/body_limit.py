"""Refusing a body that is too large before any route reads it: parsed, JSON takes many times its size."""

import re
import tempfile
from typing import IO

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainwright.backend.errors import Problem, disk_problem
from trainwright.backend.units import size

_UPLOAD = re.compile(r"PUT /api/uploads/[^/]+|POST /gradio_api/upload")
"""These go to disk as they arrive, and have a limit of their own."""
_USUAL = (4 << 20, "Upload data as a file, and give its path.")
_LARGER = {
    re.compile(r"POST /api/runs/[^/]+/checkpoints/[^/]+/ask"): (64 << 20, "Send fewer images, or scale them down."),
    re.compile(r"POST /api/import"): (16 << 20, "Send only config files."),
}
_CHUNK_BYTES = 1 << 20


class BodyLimit:
    """A body of unknown length is read to its end first, since each route has its own answer to one that breaks off."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _UPLOAD.fullmatch(route := f"{scope['method']} {scope['path']}"):
            return await self._app(scope, receive, send)
        most, advice = next((limit for pattern, limit in _LARGER.items() if pattern.fullmatch(route)), _USUAL)
        too_large = Problem("body", f"is over {size(most)}, the most that this route takes. {advice}")
        if (headers := Headers(scope=scope)).get("transfer-encoding") is None:
            fits = int(headers.get("content-length", 0)) <= most
            return await (self._app if fits else _refusal(too_large, 413))(scope, receive, send)
        with tempfile.SpooledTemporaryFile(_USUAL[0]) as body:
            message: Message = {"more_body": True}
            while message.get("more_body"):
                if (message := await receive())["type"] == "http.disconnect":
                    return None
                if body.tell() + len(chunk := message.get("body", b"")) > most:
                    return await _refusal(too_large, 413)(scope, receive, send)
                try:
                    body.write(chunk)
                except OSError as error:
                    return await _refusal(disk_problem(error), 422)(scope, receive, send)
            return await self._app(scope, _replay(body, receive), send)


def _replay(body: IO[bytes], receive: Receive) -> Receive:
    length, is_spent = body.tell(), False
    body.seek(0)

    async def again() -> Message:
        nonlocal is_spent
        if is_spent:
            return await receive()  # Which tells when the caller leaves.
        chunk = body.read(_CHUNK_BYTES)
        is_spent = body.tell() == length
        return {"type": "http.request", "body": chunk, "more_body": not is_spent}

    return again


def _refusal(problem: Problem, status: int) -> Response:
    return JSONResponse({"ok": False, "errors": [vars(problem)]}, status)
