"""What `trainwright` offers: the backend's commands, and `ui`."""

from typing import Annotated

import typer

from trainwright.backend.cli.app import app
from trainwright.backend.cli.arguments import RunsDir, opened

__all__ = ["app"]


@app.command()
def ui(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: the first free one from 7860.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="Another host name to accept. May be repeated.")] = None,
    root_path: Annotated[
        str, typer.Option(help="The sub-path under which a reverse proxy serves the console, such as /trainwright.")
    ] = "",
    public_url: Annotated[
        str,
        typer.Option(
            envvar="TRAINWRIGHT_PUBLIC_URL",
            help="The address to print, if browsers use another than the one listened on, as with a container's port.",
        ),
    ] = "",
    open_browser: Annotated[bool, typer.Option("--open", help="Open the console in a browser.")] = False,
    runs_dir: RunsDir = None,
) -> None:
    """Serve the console, and print its address with the token."""
    with opened(context, runs_dir) as workspace:
        from trainwright.webui.server.app import serve  # Gradio takes seconds to import, which no other command needs.

        serve(workspace, host, port, allow_host or (), root_path, open_browser, public_url)
