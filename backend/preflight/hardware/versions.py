"""Whether the training libraries are of versions that work with Trainwright and with each other."""

import functools
from importlib.metadata import PackageNotFoundError, requires, version

from packaging.requirements import Requirement
from packaging.version import Version

from trainwright.backend.errors import Problem

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "safetensors", "tokenizers", "deepspeed")


def installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def kernel_libraries() -> dict[str, str | None]:
    """Only shown: a run goes on without them. Some builds of torch bring Triton under another name."""
    return {"liger-kernel": installed("liger-kernel"), "triton": installed("triton") or installed("pytorch-triton")}


@functools.cache
def version_problems(with_deepspeed: bool) -> list[Problem]:
    """By what each package itself declares. pip does not hold to that when a library is replaced by hand."""
    used = [name for name in LIBRARIES if installed(name) and (with_deepspeed or name != "deepspeed")]
    problems = {}
    for owner in ("trainwright", *used):
        for need in map(Requirement, requires(owner) or ()):
            applies = need.name in used and (
                need.marker is None or need.marker.evaluate({"extra": "deepspeed" * (owner == "trainwright")})
            )
            # Vendor builds such as 2.11.0a0+nv count as the release that they lead up to.
            if applies and not need.specifier.contains(Version(found := version(need.name)).base_version):
                message = f"{found} is installed, but {owner} needs {need.specifier}. Install a version in that range."
                problems[need.name] = Problem(need.name, message)
    return list(problems.values())
