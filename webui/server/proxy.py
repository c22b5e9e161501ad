"""Living under a sub-path of a reverse proxy's site."""

import contextlib
import re
from urllib.parse import urlsplit

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from trainwright.backend.errors import refusal

# Under one of these, a path that still has its prefix could not be told from one that has lost it.
# /jobs, /storage and later pages are left out, since consoles may already be served under them.
_OWN_PATHS = {"api", "live", "run", "runs", "compare", "checkpoint", "checkpoints", "machine", "config"}
_OWN_PATHS |= {"assets", "static", "gradio_api", "svelte"}


def as_root_path(text: str) -> str:
    """With a leading slash and no trailing one; empty for the site's root."""
    path = f"/{text.strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", path, re.ASCII):
        raise refusal("--root-path", "must be a path of letters, digits and dashes, such as /trainwright.")
    if path and path.split("/")[1] in _OWN_PATHS:
        raise refusal("--root-path", f"/{path.split('/')[1]} is one of the console's own paths. Choose another.")
    return path


def as_origin(public_url: str, root_path: str) -> str:
    """The scheme, host and port of `--public-url`, or nothing if that is empty."""
    origin = public_url.strip().rstrip("/").removesuffix(root_path)
    parts = re.fullmatch(r"https?://(?:[\w.-]+|\[[\da-f:]+\])(?::\d+)?", origin, re.ASCII | re.IGNORECASE)
    with contextlib.suppress(ValueError):
        if not public_url.strip() or (parts and urlsplit(origin).port != 0):
            return origin
    advice = "Give one such as http://127.0.0.1:8000, and a sub-path with --root-path."
    raise refusal("--public-url", f"{public_url:.200} is not a scheme, a host and a port. {advice}")


class WithoutPrefix:
    """Some proxies take the sub-path off a request and some leave it on. The app gets it the first way."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app, self._root_path = app, root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, root = self._app, self._root_path
        if root and scope["type"] == "http" and scope["path"] == root:  # Relative links need the last slash.
            app = RedirectResponse(f"{root}/?{scope['query_string'].decode('latin-1')}".removesuffix("?"))
        elif root and scope.get("path", "").startswith(f"{root}/"):
            scope = {**scope, "path": scope["path"][len(root) :], "raw_path": scope["raw_path"][len(root) :]}
        await app(scope, receive, send)
