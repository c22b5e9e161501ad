"""The process that installs a package of conda-forge with py-rattler, which is in a temporary folder of its own."""

import asyncio
import os
import sys
from importlib import import_module
from pathlib import Path

_CHANNEL = "conda-forge"


async def _install(package: str, prefix: Path, cache: Path) -> None:
    rattler = import_module("rattler")
    gateway = rattler.Gateway(cache_dir=cache / "index")
    # They describe the machine, so one with an NVIDIA driver is given a CUDA build if there is one that fits.
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve([_CHANNEL], [package], gateway=gateway, virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


def main(library: str, package: str, prefix: str, cache: str) -> None:
    sys.path.insert(0, library)
    status = 0
    try:
        asyncio.run(_install(package, Path(prefix), Path(cache)))
    except Exception as error:  # rattler's errors share no class.
        print("ERROR:", *str(error).split(), file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # rattler's threads may still call into Python while it shuts down.
