"""The config that trains a run again: what was asked for, with each `auto` that decides what is learned resolved."""

import contextlib
import functools
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trainwright.backend.checkpoints.base.adapter import ADAPTER_FOLDER
from trainwright.backend.checkpoints.base.agreement import TEMPLATE_FILE
from trainwright.backend.checkpoints.base.identity import change_in, weights_fingerprint
from trainwright.backend.checkpoints.base.lineage import in_words, lineage_before
from trainwright.backend.checkpoints.base.location import NoBaseError, base_at_hand, find_base, moved_into
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE, read_settings
from trainwright.backend.config.documents import Document, flattened, nested, to_yaml
from trainwright.backend.config.keys import KEYS, SECRET_KEYS
from trainwright.backend.config.loading import is_hub_data
from trainwright.backend.config.schema import DataSource, Split
from trainwright.backend.config.tasks import is_custom_metric, reward_name
from trainwright.backend.data.archives import in_archive
from trainwright.backend.data.folders import Listing
from trainwright.backend.data.holds import STARTING_POINTS, inputs_named
from trainwright.backend.data.hub import download_folders
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.sources import find_files
from trainwright.backend.data.tokenize.cache import fingerprint
from trainwright.backend.data.tokenize.templates import NAMED_TEMPLATES
from trainwright.backend.errors import InputError, Problem
from trainwright.backend.importers.draft import printable
from trainwright.backend.preflight.data import read_template
from trainwright.backend.preflight.feedback.frozen import frozen_key
from trainwright.backend.scoring.custom import CustomFunction, kept_metric
from trainwright.backend.scoring.rewards.functions import RewardFunction, kept_rewards
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.records import DataFile, RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import counted, first_listed

_FILES_SHOWN = 3


class RepeatConfig(BaseModel):
    run_id: str
    config: dict[str, Any]
    yaml: str
    """The config, with the notes as comments at its top."""
    notes: list[Problem]
    """What was left out, and what would not be as it was."""


def repeat_config(run: RunFolder, cache: Path) -> RepeatConfig:
    """It only reads, and does without the run's state if that is damaged."""
    spec, notes = run.spec(), list[Problem]()
    values = flattened(spec.config.model_dump(mode="json", exclude_defaults=True)) | _resolved(spec)
    values |= _model(run, spec, notes)
    for split in spec.config.data.by_split:
        values[f"data.{split}"] = _data(run, spec, split, cache, notes)
    if is_custom_metric(spec.config.eval.metric):
        values["eval.metric"] = _custom_metric(run, spec, notes)
    if spec.recipe.reward_sha256:
        values["grpo.rewards"] = list(_rewards(run, spec, notes))
    if (frozen := spec.recipe.frozen_model) and frozen.is_kept:  # A run's best checkpoint may be another by now.
        values[frozen_key(spec.config)] = str(run.frozen_model)
    elif frozen and frozen.source.revision:
        message = f"was at commit {frozen.source.revision}. If it has changed since, give a folder of that commit."
        notes.append(Problem(frozen_key(spec.config), message))
    elif frozen and not base_at_hand(frozen.source, run.path.parent):
        notes.append(Problem(frozen_key(spec.config), "has since changed or gone. Name a folder with that model."))
    if isinstance(numbers := spec.config.compute.devices, list):
        del values["compute.devices"]
        values.setdefault("compute.processes", spec.compute.processes)
        message = f"is left out, since {numbers} numbers the GPUs of one machine. Any free ones will be taken."
        notes.append(Problem("compute.devices", message))
    for key, reason in SECRET_KEYS.items():
        if values.pop(key, None):
            notes.append(Problem(key, f"is left out, since {reason}. Set it again if you need it."))
    notes += _of_extension(spec)
    with contextlib.suppress(InputError):
        changes = (each for each in run.state().notices if each.kind == "changed" and each.step)
        notes += (
            Problem("compute", f"was not the same throughout. After step {each.step:,}: {each.message}")
            for each in changes
        )
    config = nested({key: values[key] for key in KEYS if values.get(key) is not None})
    return RepeatConfig(run_id=run.id, config=config, yaml=_heading(run, spec, notes) + to_yaml(config), notes=notes)


def _of_extension(spec: RunSpec) -> Iterator[Problem]:
    """The config trains all the steps in one run, which is not always what the run and its parent did."""
    if not (extension := spec.extension):
        return
    extend = shlex.join(["trainwright", "extend", "RUN", *extension.overrides, "--step", str(extension.step)])
    advice = f"To repeat the run, train the config of {extension.parent_id} again as RUN, then `{extend}`."
    if spec.recipe.ramp:
        cause = f"spans all the steps here, but the run began a new one after step {spec.recipe.ramp.after:,}"
        yield Problem("train.schedule", f"{cause}, so this config trains another model. {advice}")
    if spec.config.eval.patience:
        yield Problem("eval.patience", f"may end this config sooner than the run, which was extended. {advice}")


def _resolved(spec: RunSpec) -> Document:
    """The `auto`s that are left follow from the data or the model alone."""
    config, recipe = spec.config, spec.recipe
    values: Document = {
        "seed": config.seed,
        "train.epochs": None if config.train.steps else config.train.epochs or 1,
        "train.batch_size": config.train.batch_size,
        "train.learning_rate": recipe.learning_rate,
        "train.schedule": config.train.schedule,
        "compute.precision": spec.compute.precision,
    }
    if config.train.warmup_steps == "auto":
        values["train.warmup_steps"] = recipe.warmup_steps
    if not spec.data.most_image_tokens:  # Or `auto` has put each row's image tokens on top, which no number does.
        values["data.max_length"] = recipe.max_length
    if recipe.adapter:
        values |= {"lora.rank": recipe.adapter.rank, "lora.alpha": recipe.adapter.alpha}
    if config.eval.patience:  # They then decide the last step.
        values |= {"eval.every_steps": recipe.eval_every_steps, "eval.metric": recipe.metric}
    return values


def _custom_metric(run: RunFolder, spec: RunSpec, notes: list[Problem]) -> str:
    """As it was asked for, unless that would now be other code than the run was scored with."""
    with contextlib.suppress(InputError, OSError):
        if CustomFunction(spec.config.eval.metric, "eval.metric").sha256 == spec.recipe.metric_sha256:
            return spec.config.eval.metric
    file = spec.config.eval.metric.rpartition(":")[0]
    notes.append(Problem("eval.metric", f"names the run's own copy of {file}, which has since changed or gone."))
    return kept_metric(run, spec)


def _rewards(run: RunFolder, spec: RunSpec, notes: list[Problem]) -> Iterator[str]:
    """As `_custom_metric`."""
    for given, kept in zip(spec.config.grpo.rewards, kept_rewards(run, spec.config), strict=True):
        is_same = given == kept
        with contextlib.suppress(InputError, OSError):
            is_same = is_same or RewardFunction(given).sha256 == spec.recipe.reward_sha256[reward_name(given)]
        if not is_same:
            file = given.rpartition(":")[0]
            notes.append(
                Problem("grpo.rewards", f"names the run's own copy of {file}, since that file has changed or gone.")
            )
        yield given if is_same else kept


def base_now(run: RunFolder, spec: RunSpec) -> Path:
    """Where a new run is to find this one's base model. Raises `NoBaseError`."""
    folder = find_base(spec.model, run.path)
    # A starting point outlives the run's own link to it, should the run be removed.
    lasting = run.path.parent.joinpath(*Path(spec.model.name).parts[-3:])
    return lasting if STARTING_POINTS in lasting.parts and not change_in(spec.model, lasting) else folder


def _model(run: RunFolder, spec: RunSpec, notes: list[Problem]) -> Document:
    name, folder = spec.model.name, None
    if Path(name).is_absolute():
        try:
            name = str(folder := base_now(run, spec))
        except NoBaseError as error:
            notes.append(Problem("model.name", f"the run cannot be repeated, since {error}, or name its folder here."))
    template = _chat_template(run, spec, None if spec.recipe.adapter and spec.recipe.adapter.start else folder)
    if not (start := spec.recipe.adapter and spec.recipe.adapter.start):
        return {"model.name": name, "model.revision": spec.model.revision, "model.chat_template": template}
    own = read_settings(run.base_model / ADAPTER_FOLDER / ADAPTER_CONFIG_FILE) or {}
    if (commit := spec.model.revision) and (own.get("base_model_name_or_path"), own.get("revision")) != (name, commit):
        message = f"was at commit {commit}, which the adapter does not pin. If it has changed, give a folder of that."
        notes.append(Problem("model.base", message))
    is_there = start.revision or weights_fingerprint(Path(start.name)) == start.fingerprint
    return {
        "model.name": start.name if is_there else str(run.base_model / ADAPTER_FOLDER),
        "model.revision": start.revision,
        "model.base": name,
        "model.chat_template": template,
    }


def _chat_template(run: RunFolder, spec: RunSpec, base: Path | None) -> str | None:
    """As it was asked for, unless that would now give another template than the one that was trained with."""
    asked = spec.config.model.chat_template
    if spec.recipe.chat_template is None:
        return asked
    # Each of the template's arguments was put before it, on a line of its own.
    used = spec.recipe.chat_template.split("\n", len(spec.config.model.chat_template_kwargs))[-1]
    with contextlib.suppress(InputError, OSError, ValueError):
        if not asked and base and (base / TEMPLATE_FILE).exists():
            now = (base / TEMPLATE_FILE).read_text(encoding="utf-8")
        else:
            now = read_template(spec.config) or read_description(run.base_model).chat_template or "plain"
        if used == now or used.removeprefix("{{ bos_token }}") == NAMED_TEMPLATES.get(now):
            return asked
    return used


def _data(run: RunFolder, spec: RunSpec, split: Split, cache: Path, notes: list[Problem]) -> object:
    key, items = f"data.{split}", spec.config.data.by_split[split]
    then = spec.data.train_files if split == "train" else spec.data.eval_files
    hashes, now, written = {file.sha256 for file in then}, list[DataFile](), list[object]()
    for item in items:
        path = item.path
        if is_hub_data(path):
            notes.append(Problem(key, f"{path} is fetched as it is on the hub now, which may not be as it was."))
            then = [file for file in then if not any(map(Path(file.path).is_relative_to, download_folders()))]
        else:
            path, files = _find_files(run, path, split, cache, hashes)
            now += files
        settings = item.model_dump(mode="json", exclude_defaults=True) | {"path": path}
        written.append(path if item == DataSource(path=item.path) else settings)
    notes += (Problem(key, f"{change}, so the run will differ. {step}") for change, step in _changes(then, now))
    return written[0] if len(written) == 1 and isinstance(written[0], str) else written


def own_upload(root: Path, path: str) -> str:
    """A copy of a workspace, or one that has moved, has the upload under the same name, which tells its content."""
    for folder in inputs_named(path):
        if (root / folder).is_dir():
            return f"{root / folder}{path.partition(folder)[2]}"
    return path


def _find_files(run: RunFolder, path: str, split: Split, cache: Path, hashes: set[str]) -> tuple[str, list[DataFile]]:
    """Data that is gone may have moved along with the workspace, inside it as an upload does or beside it."""
    path = own_upload(root := run.path.parent, path)
    for each in (path, *(str(moved) for folder in (root, root.parent) for moved in moved_into(folder, Path(path)))):
        with contextlib.suppress(DataError):
            packed = in_archive(each)
            files = [packed[0]] if packed else find_files(each, split, cache, listing=Listing((root, cache)))
            if each == path or all(_fingerprint(file).sha256 in hashes for file in files):
                return each, [*map(_fingerprint, files)]
    return path, []


def _fingerprint(file: Path) -> DataFile:
    """The console asks at each visit to the Config tab, and the data may be terabytes."""
    try:
        found = file.stat()
    except OSError:
        return fingerprint(file)  # It words the refusal.
    return _remembered(file, (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))


@functools.lru_cache(maxsize=1 << 16)
def _remembered(file: Path, _stamp: tuple[int, ...]) -> DataFile:
    return fingerprint(file)


def _changes(then: list[DataFile], now: list[DataFile]) -> Iterator[tuple[str, str]]:
    """By content, so that a file under another name is no change."""
    old_paths, new_paths = ({file.path for file in files} for files in (then, now))
    old_hashes, new_hashes = ({file.sha256 for file in files} for files in (then, now))
    new = [file.path for file in now if file.sha256 not in old_hashes]
    gone = [file.path for file in then if file.sha256 not in new_hashes and file.path not in new_paths]
    for paths, fate, step in (
        ([path for path in new if path in old_paths], "changed since the run began", "Restore the old rows."),
        ([path for path in new if path not in old_paths], "came since the run began", "Name only the old files."),
        (gone, "cannot be found", "Put it back, or give its new path."),
    ):
        if paths:
            yield f"{first_listed([*dict.fromkeys(paths)], _FILES_SHOWN)} {fate}", step


def _heading(run: RunFolder, spec: RunSpec, notes: list[Problem]) -> str:
    compute, parent = spec.compute, lineage_before(run, spec).of_base.parent
    lines = [f"Trains run {run.id} again."]
    if extension := spec.extension:
        lines.append(f"That extends run {extension.parent_id} from step {extension.step:,}. This begins at step 0.")
    if parent:
        lines.append(f"Its model is the result of {in_words(parent)}.")
    lines += textwrap.wrap(
        f"It ran on {compute.device} in {counted(compute.ranks, 'process', 'processes')} with "
        f"{counted(compute.threads, 'thread')} each, under {compute.strategy}, in micro-batches of "
        f"{counted(compute.micro_batch_tokens, 'token')}. Another layout changes rounding and dropout.",
        118,
    )
    return "".join(f"# {printable(line)}\n" for line in [*lines, *(f"Note: {note}" for note in notes)])
