"""Building and running the Dockerfile without Docker, in Linux's namespaces. It needs root, on Debian or Ubuntu.

The root folder is empty but for overlays of the machine's `/usr`, `/etc` and `/var`, so apt and pip really run and
the machine stays as it is. The steps of a build have the machine's network. A container has none but its one port.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from support import container_start, dockerfile
from support.dockerfile import CHECKOUT

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_UNSHARE = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]
_DEVICES = ("null", "zero", "random", "urandom")
_FOR_DOWNLOADS = re.compile(r"PIP_.*|SSL_CERT_.*|.*_CA_BUNDLE|(HTTPS?|NO)_PROXY", re.IGNORECASE)
PATIENCE_SECONDS = 900


def _takes_overlays(folder):
    for name in ("lower", "upper", "work"):
        (folder / name).mkdir(parents=True)
    mount = ["mount", "-t", "overlay", "-o", "lowerdir=lower,upperdir=upper,workdir=work", "overlay", "lower"]
    return not subprocess.run([*_UNSHARE, *mount], cwd=folder, capture_output=True).returncode


class Engine:
    def __init__(self, folder):
        if not shutil.which("apt-get") or subprocess.run([*_UNSHARE, "--net", "true"], capture_output=True).returncode:
            pytest.skip("the replay needs apt, and root's right to make namespaces")
        if not _takes_overlays(folder / "trial"):
            pytest.skip("the replay needs a temporary folder that can hold an overlay, as a container's own cannot")
        self.folder, self.root, self.mounts = folder, folder / "root", []
        self.root.mkdir()
        self.root.chmod(0o755)
        for name in ("usr", "etc", "var", "bin", "sbin", "lib", "lib64"):
            if (place := Path("/", name)).is_symlink():
                (self.root / name).symlink_to(place.readlink())
            elif place.exists():
                self.lend(place)
        self.mounts += [["-t", "proc", "proc", "/proc"]]
        self.mounts += [["-t", "tmpfs", "-o", "mode=1777", "none", place] for place in ("/tmp", "/dev/shm")]
        self.mounts += [["--bind", f"/dev/{name}", f"/dev/{name}"] for name in _DEVICES]
        for wheels in filter(os.path.isdir, os.environ.get("PIP_FIND_LINKS", "").split()):
            self.lend(wheels)

    def lend(self, folder, at=None):
        """What is written to it stays in a layer of the engine's."""
        upper, work = (self.folder / "layers" / f"{len(self.mounts)}-{name}" for name in ("upper", "work"))
        for each in (upper, work):
            each.mkdir(parents=True)
            each.chmod(0o755)
        options = f"lowerdir={folder},upperdir={upper},workdir={work}"
        self.mounts.append(["-t", "overlay", "-o", options, "overlay", str(at or folder)])

    def step(self, command, image=None, arguments=()):
        """A RUN instruction, or with no image a step that makes the stand-in for the base."""
        image = image or dockerfile.Image({"PATH": SYSTEM_PATH})
        outer = {name: value for name, value in os.environ.items() if _FOR_DOWNLOADS.fullmatch(name)}
        env = outer | {"HOME": "/tmp"} | dict(arguments) | image.env
        with self._start(image, ["/bin/sh", "-c", command], env, offline=False) as process:
            said = process.communicate(timeout=PATIENCE_SECONDS)[0]
        assert process.returncode == 0, f"{command}\n{said}"
        return said

    def build(self, base_env):
        self.image = dockerfile.replay(
            (CHECKOUT / "Dockerfile").read_text(),
            base_env,
            lambda image, arguments, command: self.step(command, image, arguments),
            lambda _, source, target: dockerfile.copy_context(CHECKOUT, source, self.root / target.lstrip("/")),
        )

    def volumes(self, folder):
        """New ones, which as Docker's begin with the content, owner and mode of the image's folder."""
        found = {place: folder / Path(place).name for place in self.image.volumes}
        for place, volume in found.items():
            subprocess.run(["cp", "-a", f"{self.root}{place}", volume], check=True)
        return found

    def run(self, command, volumes, user=None):
        """The status and the output."""
        with self._container(command, volumes, {}, user) as process:
            said = process.communicate(timeout=PATIENCE_SECONDS)[0]
        return process.returncode, said

    @contextmanager
    def console(self, volumes, name_the_port=True):
        """The image's own command, with its port published on a free one of this machine."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
            env = {"TRAINWRIGHT_PUBLIC_URL": origin} if name_the_port else {}
            with self._container(self.image.cmd, volumes, env, None) as process:
                if not (printed := re.search(r"http://\S+", line := process.stdout.readline())):
                    pytest.fail(line + process.stdout.read())
                (port,) = self.image.ports
                asked = json.dumps({"descriptor": listener.fileno(), "port": port})
                inside = ["nsenter", f"--net=/proc/{process.pid}/ns/net", sys.executable, container_start.__file__]
                with (
                    _killed(subprocess.Popen([*inside, "publish", asked], pass_fds=[listener.fileno()])),
                    httpx.Client(base_url=origin, trust_env=False, timeout=PATIENCE_SECONDS) as client,
                ):
                    yield Container(process, printed[0], client)

    def _container(self, command, volumes, env, user):
        binds = [["--bind", str(volume), place] for place, volume in volumes.items()]
        return self._start(self.image, [*self.image.entrypoint, *command], self.image.env | env, True, binds, user)

    def _start(self, image, command, env, offline, binds=(), user=None):
        asked = {"root": str(self.root), "mounts": [*self.mounts, *binds], "hostname": secrets.token_hex(6)}
        asked |= {"offline": offline, "user": user or image.user, "workdir": image.workdir}
        asked |= {"env": env, "command": command}
        line = [*_UNSHARE, *["--net"] * offline, sys.executable, "-I", container_start.__file__, "enter"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return _killed(subprocess.Popen([*line, json.dumps(asked)], text=True, **pipes))


class Container:
    def __init__(self, process, printed, client):
        self.process, self.printed, self.client = process, printed, client
        (self.first,) = psutil.Process(process.pid).children()

    def stop(self):
        """As `docker stop` does. Returns what it has printed since the address."""
        self.first.terminate()
        self.process.wait(PATIENCE_SECONDS)
        return self.process.stdout.read()


@contextmanager
def _killed(process):
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                children = psutil.Process(process.pid).children()
                for child in children:  # `--kill-child` lapses when a process changes its user.
                    child.kill()
                if not children:
                    process.kill()
