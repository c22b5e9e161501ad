"""What `scripts/install.py` asks of pip, beside each kind of torch."""

import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]
PROJECT = """
[build-system]
requires = ["setuptools>=77"]
[project]
name = "trainwright"
dependencies = ["gradio>=6", "pydantic>=2.12", "torch>=2.11.0a0", "transformers>=5.17", "typer>=0.20"]
optional-dependencies = {dev = ["liger-kernel>=0.8", "ruff", "triton"]}
"""
PINS = ["liger-kernel==0.8.7", "pydantic==2.14.4", "torch==2.13.0", "transformers==5.27.1", "triton==3.6.0"]
VENDOR = {"torch": "2.11.0a0+nv", "pytorch_triton": "3.6.0", "transformers": "5.17.0", "typer": "0.9", "pytest": "9"}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives each call of pip as its arguments and its pins. Everything else is real, in a bare environment."""

    def run(target, cuda, refused=None):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
        site = next(tmp_path.glob("env/lib/*/site-packages"))
        (site / "pip").symlink_to(Path(__import__("pip").__file__).parent)
        for name, version in (VENDOR | {"setuptools": "80"}).items():
            (site / f"{name}-{version}.dist-info").mkdir()
            (site / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (site / "torch").mkdir()
        (site / "torch/version.py").write_text(f"cuda = {cuda!r}")
        (tmp_path / "pyproject.toml").write_text(PROJECT)
        (tmp_path / "constraints.txt").write_text("\n".join(PINS))
        calls, really_run = [], subprocess.run

        def intercepted(command, **options):
            if "pip" not in command:
                return really_run(command, **options)
            at = command.index("-c")
            arguments = [each for each in command[at + 2 :] if not each.startswith(("--quiet", "--retries", "--time"))]
            calls.append((" ".join(arguments), set(Path(command[at + 1]).read_text().split())))
            return subprocess.CompletedProcess(command, int(refused in arguments))

        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(subprocess, "run", intercepted)
        runpy.run_path(str(CHECKOUT / "scripts/install.py"))["main"](tmp_path / "env", target)
        return [arguments for arguments, _ in calls], set.union(*(pins for _, pins in calls))

    return run


@pytest.mark.parametrize(("target", "first"), [(".", "-e ."), (".[dev]", "-e . ruff")])
def test_beside_a_cuda_torch_liger_comes_pinned_and_triton_is_left_alone(install, target, first):
    calls, pins = install(target, "13.0")
    assert calls == [first, "--no-deps liger-kernel"]
    assert pins == {"liger-kernel==0.8.7", "pydantic==2.14.4", "torch==2.11.0a0+nv", "transformers==5.27.1"}


def test_beside_a_cpu_torch_only_the_target_is_installed_and_triton_stays_pinned(install):
    calls, pins = install(".[dev]", None)
    assert calls == ["-e .[dev]"] and "triton==3.6.0" in pins


def test_the_report_installs_only_what_is_lacking_and_goes_on_without_liger(install, capsys):
    calls, pins = install("report", "13.0", refused="liger-kernel")
    own = "--no-deps --no-build-isolation -e ."
    assert calls == ["pydantic>=2.12 typer>=0.20", own, "hypothesis", "--no-deps liger-kernel"]
    assert pins == {"liger-kernel==0.8.7", "pydantic==2.14.4", "torch==2.11.0a0+nv"}
    assert "goes on without liger-kernel" in capsys.readouterr().err


def test_the_command_starts_without_what_the_report_leaves_out():
    left_out = runpy.run_path(str(CHECKOUT / "scripts/install.py"))["NOT_FOR_THE_REPORT"]
    needs = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert "gradio" in left_out and set(left_out) <= {Requirement(each).name for each in needs}
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({[name.replace('-', '_') for name in left_out]})); "
        "import trainwright.webui.commands, trainwright.backend.manager.gpu_report.parts"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_with_no_ensurepip_the_containers_pip_is_found_though_it_is_not_beside_torch(tmp_path):
    """As in PyTorch's own image, whose pip is Ubuntu's."""
    (tmp_path / "local/torch").mkdir(parents=True)
    (tmp_path / "local/torch-2.13.0.dist-info").mkdir()
    (tmp_path / "local/torch/__init__.py").touch()
    (tmp_path / "local/torch-2.13.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.13.0\n")
    code = (
        "import pathlib, runpy, sys; sys.modules['ensurepip'] = None; sys.path.insert(0, sys.argv[1])\n"
        f"runpy.run_path({str(CHECKOUT / 'scripts/install.py')!r})['create'](pathlib.Path('env'))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "local"], cwd=tmp_path, check=True)
    found = subprocess.check_output(
        [tmp_path / "env/bin/python", "-I", "-c", "import pip, torch; print(torch.__file__)"]
    )
    assert found.decode().startswith(str(tmp_path / "local"))
