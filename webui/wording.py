"""The backend's messages as the console says them: where one names a command or a flag, a page has a button."""

import re
from collections.abc import Mapping

from trainwright.backend.errors import InputError, disk_problem
from trainwright.backend.manager.results import MENDABLE

_ON_A_PAGE = {
    r" See `trainwright \w+`\.": "",
    r": `trainwright pin [^`]*`": "",
    r": `trainwright config [^`]*`": "",
    re.escape(MENDABLE): "Repair can mend this.",
    r"`verify --behaviour` loads": "“Verify behaviour too” loads",
    r"give its folder as --base": "give its folder under “Base model folder”",
    r"Raise the max new tokens": "Raise “Max new tokens”",
    r"Run `(make|trainwright) llama-cpp`": "Press “Set up llama.cpp” in the export form, under GGUF",
    r" See what `trainwright doctor` says of it\.": "",
    r"Export it as hf": "Export it as a Hugging Face folder",
    r"Add --public": "Tick “Public”",
    r"Leave out --public": "Untick “Public”",
}


def for_console(message: str) -> str:
    for command, button in _ON_A_PAGE.items():
        message = re.sub(command, button, message)
    return message


def refusals(error: InputError | OSError, labels: Mapping[str, str]) -> list[str]:
    """`labels` are those of a form's fields, by the argument that each gives. An empty one leaves the name out."""
    problems = error.problems if isinstance(error, InputError) else [disk_problem(error)]
    return [f"{labels.get(each.key, each.key)}: {each.message}".removeprefix(": ") for each in problems]
