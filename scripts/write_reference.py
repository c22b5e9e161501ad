"""Write `docs/reference.md` from the schema and the commands; with `--print`, print it instead."""

import json
import sys
from pathlib import Path

import typer

from trainwright.backend.config.keys import KEYS
from trainwright.webui.commands import app


def config_rows() -> list[str]:
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for key in KEYS.values():
        shown = key.default if isinstance(key.default, str) else json.dumps(key.default)
        default = "required" if key.required else "" if key.default is None else f"`{shown}`"
        rows.append(f"| `{key.name}` | {key.accepts} | {default} | {key.help} |")
    return rows


def command_sections() -> list[str]:
    lines = []
    for name, command in typer.main.get_command(app).commands.items():  # type: ignore[attr-defined]
        lines += ["", f"### `trainwright {name}`", "", command.help, ""]
        for parameter in command.params:
            label = (
                parameter.opts[0] if parameter.opts[0].startswith("--") else parameter.metavar or parameter.name.upper()
            )
            if label not in ("--json", "--runs-dir"):
                lines.append(f"- `{label}`: {parameter.help}")
    return lines


def page() -> str:
    lines = [
        "# Config and command reference",
        "",
        "`make docs` writes this page from the code.",
        "",
        "## Config keys",
        "",
        "A config is YAML, JSON or TOML. Without a `lora` section all weights train; an empty one takes its defaults.",
        "On the command line, `key=value` overrides a key, and `key=null` unsets an optional one. A path in a file is",
        "relative to that file, and a path in an override to the working folder.",
        "",
        *config_rows(),
        "",
        "## Commands",
        "",
        "Every command takes `--runs-dir`, which defaults to `TRAINWRIGHT_RUNS` or else `./runs`. All but `ui` take",
        "`--json`, and then print only JSON on standard output. The exit status is 0 if all is well, 1 if the run or",
        "verification failed, and 2 if the input was refused.",
        *command_sections(),
    ]
    return "\n".join(lines).replace("\n\n\n", "\n\n").rstrip() + "\n"


if __name__ == "__main__":
    if "--print" in sys.argv:
        print(page(), end="")
    else:
        (Path(__file__).parents[1] / "docs" / "reference.md").write_text(page())
