"""Reading a Dockerfile and a .dockerignore by Docker's rules. What is not understood raises."""

import json
import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

CHECKOUT = Path(__file__).parents[2]


@dataclass
class Image:
    """The settings that hold after some of the instructions."""

    env: dict[str, str]
    base: str = ""
    workdir: str = "/"
    user: str = "0:0"
    volumes: list[str] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)
    entrypoint: list[str] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)


def instructions(text):
    lines = (line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#"))
    return [tuple(line.split(None, 1)) for line in "\n".join(lines).replace("\\\n", "").splitlines()]


def replay(text, env, run, copy):
    """Calls `run(image, arguments, command)` and `copy(image, source, target)` in order, and returns the image."""
    image, arguments = Image(dict(env)), {}

    def expanded(words):
        return re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda name: (arguments | image.env)[name[1] or name[2]], words)

    for keyword, rest in instructions(text):
        match keyword:
            case "ARG" | "ENV":
                pairs = dict(pair.split("=", 1) for pair in shlex.split(expanded(rest)))
                (arguments if keyword == "ARG" else image.env).update(pairs)
            case "FROM" if not image.base:
                image.base, arguments = expanded(rest), {}
            case "RUN" if not rest.startswith(("-", "[")):
                run(image, arguments, rest)
            case "COPY" if not rest.startswith(("-", "[")):
                source, target = expanded(rest).split()
                copy(image, source, str(PurePosixPath(image.workdir, target)))
            case "WORKDIR":
                image.workdir = str(PurePosixPath(image.workdir, expanded(rest)))
            case "USER":
                image.user = expanded(rest)
            case "EXPOSE":
                image.ports += map(int, rest.split())
            case "VOLUME":
                image.volumes += json.loads(rest)
            case "ENTRYPOINT" | "CMD":
                setattr(image, keyword.lower(), json.loads(rest))
            case _:
                raise NotImplementedError(f"The replay does not know `{keyword} {rest}`.")
    return image


def _as_regex(pattern):
    wild = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(\*\*/|\*\*|\*|\?)", pattern.strip("/"))
    return re.compile("".join(wild.get(part) or re.escape(part) for part in parts) + "(/.*)?")


def context_files(folder):
    """What `docker build` would be sent. A pattern matches a path or a folder above it, and the last match decides."""
    lines = [line.strip() for line in (folder / ".dockerignore").read_text().splitlines()]
    rules = [(line[0] == "!", line.removeprefix("!")) for line in lines if line and line[0] != "#"]

    def below(parent):
        for path in sorted(parent.iterdir()):
            name = path.relative_to(folder).as_posix()
            is_sent = [True, *(keeps for keeps, pattern in rules if _as_regex(pattern).fullmatch(name))][-1]
            if path.is_symlink() or not path.is_dir():
                yield from [name] * is_sent
            elif is_sent or any(keeps and pattern.startswith((f"{name}/", "*")) for keeps, pattern in rules):
                yield from below(path)

    return list(below(folder))


def copy_context(folder, source, target):
    """For their owner alone, as from a checkout made under `umask 077`."""
    for name in context_files(folder):
        if PurePosixPath(name).is_relative_to(source):
            (copied := target / PurePosixPath(name).relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, copied)
            copied.chmod(0o600)
