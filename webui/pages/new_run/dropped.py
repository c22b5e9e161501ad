"""Files that are dropped on the form: data is kept in the workspace, and configs are imported.

The form remembers its imported files, and imports them all again with each new one, so their order cannot matter.
They stay in Gradio's folder of uploads, not in the workspace, since another tool's config may hold a token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from gradio.utils import get_upload_folder
from markupsafe import Markup
from pydantic import BaseModel

from trainwright.backend.config.documents import Document, flattened, nested, read_document
from trainwright.backend.config.keys import KEYS, nearest_key
from trainwright.backend.errors import InputError, Problem, disk_problem, refusal
from trainwright.backend.importers.recognition import CONFIG_SUFFIXES, TRAINERS, config_kind
from trainwright.backend.manager.results import Imported
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.units import counted, listed
from trainwright.webui import form, source_table
from trainwright.webui.form import METHOD, PRESET, Values
from trainwright.webui.pages.new_run import edits, wording
from trainwright.webui.pages.new_run.edits import Edited, Form, Notice
from trainwright.webui.server.uploads import keep_upload

_OURS, _LIST = "Trainwright", "data set list"
_DATA, _WEIGHTS = "data.train", "grpo.reward_weights"
_OF_THIS_MACHINE = ("name", "report.", "recovery.", "compute.launcher", "compute.slurm.")
"""These outlast the import of a training config that does not set them."""


class Dropped(BaseModel):
    data: list[str] = []
    configs: list[str] = []
    fault: str | None = None


@dataclass(frozen=True)
class _File:
    path: Path
    kind: str | None
    waits: bool = False

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def trains(self) -> bool:
        return self.kind in (*TRAINERS, _OURS)

    def replaces(self, other: "_File") -> bool:
        return self.kind == other.kind or (self.trains and other.trains) or self.kind == _OURS


def sort_out(uploads: Sequence[str], workspace: Workspace, takes_data: bool) -> Dropped:
    dropped = Dropped()
    for path in map(Path, uploads):
        suffix = path.suffix.lower()
        if not takes_data or suffix in CONFIG_SUFFIXES or (suffix == ".json" and config_kind(path)):
            dropped.configs.append(str(path))
            continue
        try:
            dropped.data.append(str(keep_upload(path, workspace.runs_dir)))
        except OSError as error:
            return Dropped(fault=f"{path.name} could not be saved in the workspace. {disk_problem(error).message}")
    return dropped


def _files(paths: Sequence[str]) -> list[_File]:
    """Those that are still among the uploads."""
    folder = Path(get_upload_folder()).resolve()
    found = [path for path in map(Path, paths) if path.resolve().is_relative_to(folder) and path.is_file()]
    kinds = [config_kind(path) for path in found]
    return [
        _File(path, kind, kind == _LIST and "LLaMA-Factory" not in kinds)
        for path, kind in zip(found, kinds, strict=True)
    ]


def _combinable(current: Form) -> list[_File]:
    """A config of our own is not imported again with the next file. What it put in the form stays there."""
    return [file for file in _files(current.files) if file.kind != _OURS]


def _import(files: Sequence[_File], workspace: Workspace) -> Imported:
    paths = [file.path for file in files if not file.waits]
    if paths and [file.kind for file in files] != [_OURS]:
        imported = workspace.import_config(*paths)
        if "task" not in imported.config and any(file.trains for file in files):
            raise InputError(*imported.notes)  # The form's own task must not stand in for a method that we lack.
        return imported
    document = nested(read_document(paths[0])) if paths else {}
    config = flattened(document)
    left = {key: f"is not a known key. Did you mean {nearest_key(key)}?" for key in config.keys() - {*KEYS, "lora"}}
    if config.get("model.trust_remote_code"):
        left["model.trust_remote_code"] = "is never imported. Read the model's code, then turn it on."
    kept = {key: value for key, value in config.items() if key not in left and value is not None}
    kept, code = _without_code(kept)
    if paths and "task" not in config:
        raise refusal(paths[0].name, "names no task. Add one, and drop it again.")
    lora: Document = {"lora": {}} if document.get("lora") == {} else {}
    dropped = [Problem(*each) for each in sorted((left | code).items())]
    return Imported(tools=[_OURS] * len(paths), config=lora | nested(kept), yaml="", dropped=dropped, notes=[])


def _without_code(config: Document) -> tuple[Document, dict[str, str]]:
    """A dry run would run the functions that a file names. With what was left out, by key."""
    kept, left = dict(config), {}
    for key in (form.REWARDS, "eval.metric"):
        given = config.get(key, [])
        items = given if isinstance(given, list) else [given]
        is_code = [".py:" in str(item) for item in items]
        if not any(is_code):
            continue
        named = listed([f"{item!s:.200}" for item in compress(items, is_code)])
        left[key] = f"has {named}, and code is never imported. Read it, then type it in."
        del kept[key]
        if key == form.REWARDS:
            others = [not each for each in is_code]
            kept[key] = list(compress(items, others))
            if (weights := kept.pop(_WEIGHTS, None)) is not None:
                weights = weights if isinstance(weights, list) else [weights]
                left[key] += f" The weights were {form.as_text(weights):.200}."
                kept |= {_WEIGHTS: list(compress(weights, others))} if any(others) else {}
    return kept, left


def _values(imported: Imported) -> Values:
    """Only of the controls that it sets."""
    config = flattened(imported.config)
    values = form.to_values(config) | {METHOD: "lora" if "lora" in imported.config else "full"}
    return {name: value for name, value in values.items() if name in config or (name == METHOD and "task" in config)}


def _notes(imported: Imported) -> list[Problem]:
    """Without those on what the files lack, which the form may have."""
    lacking = {"config", *([] if _DATA in flattened(imported.config) else [_DATA])}
    return [note for note in imported.notes if note.key not in lacking]


def account(current: Form, workspace: Workspace) -> str:
    """The imported files, with what was not carried over."""
    files = _files(current.files)
    try:
        imported = _import(files, workspace)
    except InputError:  # A file that one of them names has changed since.
        return wording.render("imported", files=[])
    return wording.render("imported", files=files, imported=imported, notes=_notes(imported))


def with_dropped(current: Form, dropped: Dropped, workspace: Workspace) -> Edited:
    if dropped.fault:
        return Edited(form=current, notice=edits.refused("Nothing was uploaded.", [dropped.fault]))
    edited = Edited(form=current)
    if new := _files(dropped.configs):
        earlier = _combinable(current)
        kept = [file for file in earlier if not any(each.replaces(file) for each in new)]
        gone = [file.name for file in earlier if file not in kept and file not in new]
        title = f"Imported {listed([file.name for file in new])}{f' in place of {listed(gone)}' if gone else ''}."
        try:
            edited = _with_files(current, [*kept, *new], any(file.trains for file in new), title, workspace)
        except InputError as error:
            edited.notice = _refusal("Nothing was imported.", error)
    if dropped.data:
        sources = edited.form.values[_DATA]
        edited.form = edited.form.holding({_DATA: source_table.with_upload(sources, *dropped.data)})
    return edited


def without_file(current: Form, path: str, workspace: Workspace) -> Edited:
    files = [file for file in _files(current.files) if str(file.path) != path]
    try:
        return _with_files(current, files, False, f"Removed {Path(path).name} from the import.", workspace)
    except InputError as error:
        return Edited(form=current, notice=_refusal("Nothing was removed.", error))


def _refusal(title: str, error: InputError) -> Notice:
    lines = [wording.subject(Path(each.key).name) + " " + wording.linked(each.message) for each in error.problems]
    return edits.refused(title, lines)


def _with_files(current: Form, files: list[_File], is_new_run: bool, title: str, workspace: Workspace) -> Edited:
    """A training config fills in the whole form. Any other file changes only what it makes different."""
    paths = [str(file.path) for file in files]
    imported = _import(_files(paths), workspace)
    now, own = _values(imported), edits.typed(current)
    if is_new_run:
        stays = _OF_THIS_MACHINE + ("data.",) * (_DATA not in now and _DATA in own)
        changes = {name: form.BLANK[name] for name in KEYS if not name.startswith(stays)} | now | {PRESET: None}
    else:
        was = _values(_import(_combinable(current), workspace))
        changes = {name: now.get(name, form.BLANK[name]) for name in was | now if now.get(name) != was.get(name)}
    placed = {name: value for name, value in current.placed.items() if name not in changes}
    after = current.holding(changes, placed=placed, files=paths)
    lost = [f"{Path(path).name} is gone. Drop it again." for path in current.files if not _files([path])]
    lines = [*lost, *edits.replaced(current, after, own), *edits.misfits(now)]
    counts = {"note": len(_notes(imported)), "dropped key": len(imported.dropped)}
    if to_read := [counted(count, noun) for noun, count in counts.items() if count]:
        lines.append(Markup('Read its <a href="#imported" data-field="import">{}</a>.').format(listed(to_read)))
    return Edited(form=after, notice=edits.notice(title, lines))
