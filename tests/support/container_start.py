"""The two programs of `support.container`: one becomes a container's first process, and one publishes its port."""

import asyncio
import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
OTHER_ADDRESS = "127.0.0.2"
"""As the container's own interface would be, it is out of reach of a server that listens on 127.0.0.1."""


def enter(root, mounts, hostname, offline, user, workdir, env, command):
    assert os.getpid() == 1, "It must be in namespaces of its own, or its mounts and host name would be the machine's."
    for *arguments, place in mounts:
        target = Path(root + place)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch() if arguments[-1].startswith("/dev/") else target.mkdir(exist_ok=True)
        subprocess.run(["mount", *arguments, target], check=True)
    socket.sethostname(hostname)
    if offline:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    Path(root + workdir).mkdir(parents=True, exist_ok=True)
    path = env["PATH"].split(":")
    os.chroot(root)
    os.chdir(workdir)
    uid, gid = map(int, user.split(":"))
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)
    found = (os.path.join(folder, command[0]) for folder in path)  # noqa: PTH118  Nothing can be imported any more.
    os.execve(next(each for each in found if os.access(each, os.X_OK)), command, env)


async def publish(descriptor, port):
    async def pour(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while chunk := await reader.read(1 << 16):
                writer.write(chunk)
                await writer.drain()

    async def forward(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            inner_reader, inner_writer = await asyncio.open_connection(OTHER_ADDRESS, port)
            await asyncio.gather(pour(reader, inner_writer), pour(inner_reader, writer))

    await (await asyncio.start_server(forward, sock=socket.socket(fileno=descriptor))).serve_forever()


if __name__ == "__main__":
    os.umask(0o022)
    asked = json.loads(sys.argv[2])
    enter(**asked) if sys.argv[1] == "enter" else asyncio.run(publish(**asked))
