import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def test_the_wheel_holds_every_file_and_its_command_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in ("backend", "webui", "assets"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {f"trainwright/{path.relative_to(source)}" for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected

    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel], check=True
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    code = "from trainwright.assets import ASSETS; print(ASSETS)"
    assert subprocess.check_output([sys.executable, "-c", code], **options).startswith(str(site))
    assert subprocess.check_output([site / "bin/trainwright", "list", "--json"], **options).strip() == "[]"


def test_the_reference_page_is_up_to_date():
    page = subprocess.check_output([sys.executable, CHECKOUT / "scripts/write_reference.py", "--print"], text=True)
    assert page == (CHECKOUT / "docs/reference.md").read_text(), "run `make docs`"
