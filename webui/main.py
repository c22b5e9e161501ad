"""Where the `trainwright` command begins."""

import atexit
import gc

from trainwright.backend import imports


def main() -> None:
    with imports.at_start():
        from trainwright.webui.commands import app

    # Python's last search for garbage would take up to half a second, just before all memory is given back anyway.
    atexit.register(gc.freeze)
    app()
