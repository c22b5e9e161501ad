"""One gate around every route: the Host and Origin must be ours, and the caller must hold the token."""

import contextlib
import hashlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Collection
from pathlib import Path
from urllib.parse import quote, unquote, urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainwright.backend.store.work_dir import spare_dir, work_dirs
from trainwright.webui.rendering import render

_HEADERS = {
    # Gradio needs inline and evaluated scripts. The policy is here to keep the page from reaching any other host.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}
_TOKEN_FILE = ".token"
_COOKIE_SECONDS = 30 * 24 * 3600


def console_token(runs_dir: Path) -> str:
    """Kept for its owner alone, so that open pages still work after the console restarts.

    That is in the workspace or, if that is read-only or full, in its spare folder, if there is room.
    """
    if token := os.environ.get("TRAINWRIGHT_TOKEN", "").strip():
        return token
    for folder in work_dirs(runs_dir):
        with contextlib.suppress(OSError, UnicodeError):
            if token := (folder / _TOKEN_FILE).read_text().strip():
                return token
    runs_dir.mkdir(parents=True, exist_ok=True)
    token = secrets.token_urlsafe(24)
    if not _keep(token, runs_dir):
        with contextlib.suppress(OSError):
            _keep(token, spare_dir(runs_dir))
    return token


def _keep(token: str, folder: Path) -> bool:
    try:
        (folder / _TOKEN_FILE).touch(mode=0o600)
        (folder / _TOKEN_FILE).write_text(token)
    except OSError:
        return False
    return True


def host_names(bound: str, extra: Collection[str]) -> set[str]:
    names = {"localhost", bound, *extra}
    if bound not in ("localhost", "127.0.0.1", "::1"):
        names |= {socket.gethostname(), socket.getfqdn()}
    return {name.lower() for name in names}


class Gate:
    def __init__(self, app: ASGIApp, token: str, hosts: Collection[str], root_path: str = "") -> None:
        self._app, self._token, self._hosts, self._root_path = app, token, hosts, root_path
        # Browsers share cookies between ports, so each token has a cookie of its own.
        digest = hashlib.sha256(b"cookie " + token.encode()).hexdigest()
        self._cookie, self._session = f"trainwright-{digest[:8]}", digest[8:]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = None if scope["type"] == "lifespan" else self._intercept(HTTPConnection(scope))
        if answer is not None and scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await (answer or self._app)(scope, receive, send_with_headers)

    def _intercept(self, request: HTTPConnection) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        # The name that the browser used, if a proxy put its own in Host. Another site's page cannot set this header.
        public = request.headers.get("x-forwarded-host", host).split(",")[0].strip()
        if not (self._is_ours(host) and self._is_ours(public)):
            return _refuse(
                request, 403, "This console does not answer to that host name. Start it with --allow-host NAME."
            )
        if origin is not None and origin.partition("://")[2].lower() not in (host.lower(), public.lower()):
            return _refuse(request, 403, "Requests from other sites are refused.")
        given = request.query_params.get("token")
        if _same(_pasted_token(given), self._token) and request.scope.get("method") == "GET":
            return self._sign_in(request)
        scheme, _, credential = request.headers.get("authorization", "").partition(" ")
        bearer = credential if scheme.lower() == "bearer" else None  # A proxy may pass on its own password.
        if _same(bearer, self._token) or _same(request.cookies.get(self._cookie), self._session):
            return None
        if given is not None or bearer:
            message = "That token is wrong, or is another console's. Use the one that `trainwright ui` printed."
            return _refuse(request, 401, message, is_mistake=True)
        return _refuse(request, 401, "This console needs its token. Open the address that `trainwright ui` printed.")

    def _is_ours(self, host: str) -> bool:
        """Another site can point a name of its own at this machine, but not a bare address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or ipaddress.ip_address(name) is not None
        except ValueError:
            return False

    def _sign_in(self, request: HTTPConnection) -> Response:
        """Swap the token for a cookie, so that it does not stay in the address bar."""
        query = urlencode(_without_token(request))
        path = f"{self._root_path}/{quote(request.scope['path'].lstrip('/'))}"
        response = RedirectResponse(path + (f"?{query}" if query else ""), 303)
        response.set_cookie(
            self._cookie,
            self._session,
            max_age=_COOKIE_SECONDS,
            path=self._root_path or "/",
            secure=request.headers.get("x-forwarded-proto") == "https",
            httponly=True,
            samesite="lax",
        )
        return response


def _without_token(request: HTTPConnection) -> list[tuple[str, str]]:
    return [(name, value) for name, value in request.query_params.multi_items() if name != "token"]


def _pasted_token(given: str | None) -> str | None:
    """People paste the whole address that was printed, too."""
    _, found, token = (given or "").partition("/?token=")
    return unquote(token) if found else given


def _same(given: str | None, secret: str) -> bool:
    """Copying from a terminal often adds a space or a line's end."""
    return given is not None and secrets.compare_digest(given.strip().encode(), secret.encode())


def _refuse(request: HTTPConnection, status: int, message: str, is_mistake: bool = False) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    if "text/html" in request.headers.get("accept", ""):
        values = {"ask": status == 401, "is_mistake": is_mistake, "query": _without_token(request)}
        return HTMLResponse(render("gate.html", message=message, **values), status, headers)
    return JSONResponse({"ok": False, "errors": [{"key": "request", "message": message}]}, status, headers)
