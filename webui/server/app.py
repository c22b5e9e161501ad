"""Putting the pages, the API and the gate together, and serving them."""

import ctypes
import errno
import gc
import json
import logging
import os
import socket
import threading
import time
import warnings
import webbrowser
from collections.abc import Collection
from urllib.parse import quote, urlsplit

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from trainwright.assets import ASSETS
from trainwright.backend.errors import TrainwrightError, refusal
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api import REFUSALS, api_routes, refused
from trainwright.webui.pages import build_pages
from trainwright.webui.pages.polling import ReadAhead, Renderings, live_routes
from trainwright.webui.server import plotly
from trainwright.webui.server.body_limit import BodyLimit
from trainwright.webui.server.gate import Gate, console_token, host_names
from trainwright.webui.server.proxy import WithoutPrefix, as_origin, as_root_path
from trainwright.webui.server.uploads import MAX_UPLOAD_BYTES
from trainwright.webui.theme import THEME

_FIRST_PORT = 7860
_TRIM_SECONDS = 5

log = logging.getLogger(__name__)


def create_app(workspace: Workspace, token: str, hosts: Collection[str], root_path: str = "") -> ASGIApp:
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)
    for kind in REFUSALS:
        app.add_exception_handler(kind, refused)
    app.include_router(api_routes(workspace))
    app.include_router(plotly.routes())
    renderings = Renderings(workspace)
    app.include_router(live_routes(workspace, renderings))
    warnings.filterwarnings("ignore", "SSR mode is not supported")  # Gradio says so even when it is turned off.
    static = ASSETS / "static"
    sheets = sorted(static.glob("*.css"), key=lambda file: (file.name != "console.css", file))
    style, scripts = (
        "".join(file.read_text(encoding="utf-8") for file in files) for files in (sheets, sorted(static.glob("*.js")))
    )
    known = json.dumps({"plotly": plotly.ADDRESS})
    gr.mount_gradio_app(
        app,
        build_pages(workspace),
        "/",
        theme=THEME,
        # As a plain style element, since Gradio rewrites the selectors of a stylesheet that it is given.
        head=f"<style>{style}</style><script>window.trainwright = {known};{scripts}</script>",
        favicon_path=str(static / "logo.svg"),
        footer_links=[],
        run_history=False,
        enable_monitoring=False,
        show_error=False,
        ssr_mode=False,
        mcp_server=False,
        max_file_size=MAX_UPLOAD_BYTES,
        root_path=root_path or None,
        app_kwargs={"docs_url": None, "redoc_url": None},
    )
    return WithoutPrefix(Gate(BodyLimit(ReadAhead(app, renderings)), token, hosts, root_path), root_path)


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in range(_FIRST_PORT, _FIRST_PORT + 100) if port is None else [port]:
        try:
            return socket.create_server((host, candidate), family=family)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise refusal(
                    "--host", f"{host} is not an address of this machine. Use 127.0.0.1 or 0.0.0.0."
                ) from None
    raise refusal("--port", f"{port or _FIRST_PORT} is in use or not allowed. Choose another.")


def _hand_back_freed_memory() -> None:
    """glibc keeps what each worker thread has freed, and checking a form frees a whole tokenizer."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        time.sleep(_TRIM_SECONDS)
        trim(0)


def _recover(workspace: Workspace) -> None:
    """The pages are of use even if the workspace cannot be written."""
    try:
        workspace.recover()
        threading.Thread(target=workspace.sweep_leftovers, daemon=True).start()
    except (TrainwrightError, OSError) as error:
        log.warning("Interrupted runs were not resumed: %s", error)


def serve(
    workspace: Workspace,
    host: str,
    port: int | None,
    allowed_hosts: Collection[str],
    root_path: str,
    open_browser: bool,
    public_url: str = "",
) -> None:
    root_path = as_root_path(root_path)
    if public := as_origin(public_url, root_path):
        allowed_hosts = [*allowed_hosts, str(urlsplit(public).hostname)]
    listener = _listen(host, port)
    # Accepted connections inherit this; without it each small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    token = console_token(workspace.runs_dir)
    app = create_app(workspace, token, host_names(host, allowed_hosts), root_path)
    gc.freeze()  # Or each full collection walks all of Gradio, in the middle of someone's page.
    shown = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    origin = public or f"http://{shown}:{listener.getsockname()[1]}"
    address = f"{origin}{root_path}/?token={quote(token, safe='')}"
    print(
        f"Trainwright is at {address}\nRuns are kept in {workspace.runs_dir}, and continue if the console is closed.",
        flush=True,
    )
    # With no screen, Python would start a text browser in this terminal.
    if open_browser and (
        os.uname().sysname == "Darwin" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
    ):
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    threading.Thread(target=_recover, args=[workspace], daemon=True).start()
    threading.Thread(target=workspace.record_machine, daemon=True).start()
    threading.Thread(target=_hand_back_freed_memory, daemon=True).start()
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=1)
    uvicorn.Server(config).run(sockets=[listener])
