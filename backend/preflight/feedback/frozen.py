"""Finding a run's teacher or reward model, and checking that it suits the model that is trained."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainwright.backend.checkpoints.catalogue import best_of, list_checkpoints
from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, MODEL_FOLDER
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, read_recorded
from trainwright.backend.config.schema import ModelConfig, RunConfig
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.data.tokenize.vocabulary import Tokens
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.paths import is_plain_name
from trainwright.backend.preflight.lora.locating import locate
from trainwright.backend.preflight.models import describe_into, description_folder
from trainwright.backend.store.model_description import ModelDescription, read_description
from trainwright.backend.store.records import FrozenModel
from trainwright.backend.store.run_folder import RunFolder, is_run, run_folders
from trainwright.backend.units import counted, first_listed

TEACHER, REWARD_MODEL = "distill.teacher", "grpo.reward_model"


def frozen_key(config: RunConfig) -> str:
    return TEACHER if config.distill.teacher else REWARD_MODEL


def find_frozen(config: RunConfig, student: Path, root: Path, cache: Path) -> tuple[FrozenModel | None, list[Problem]]:
    """And any warnings. `student` is the folder that describes the model which is trained."""
    if not (given := config.distill.teacher or config.grpo.reward_model):
        return None, []
    key = frozen_key(config)
    name = _model_in(given, root, key)
    is_ours = Path(name).is_absolute() and (Path(name) / OUTPUTS_FILE).is_file()
    task = "sft" if key == TEACHER else "reward"
    made_for = read_recorded(Path(name)).task if is_ours else task
    if TASKS[made_for].head != TASKS[task].head or not (key == TEACHER or TASKS[made_for].uses_chat_template):
        wanted = "a model that writes text" if key == TEACHER else "a run or checkpoint of the reward task"
        raise refusal(key, f"{given} was trained for {made_for}. Choose {wanted}.")
    asked = ModelConfig(name=name, trust_remote_code=config.model.trust_remote_code)
    as_run = RunConfig.model_validate({"task": task, "model": asked, "data": config.data})
    try:
        source, adapter = locate(asked, to_train=False)
        folder = description_folder(source, as_run, cache, adapter.folder if adapter else None)
        describe_into(folder, source, as_run, adapter.folder if adapter else None)
    except InputError as error:
        raise InputError(*(replace(each, key=key, fix=()) for each in error.problems)) from None
    model = read_description(folder)
    if model.published and model.published.obstacle:
        raise refusal(key, f"{given} cannot be used: {model.published.obstacle}. Choose another.")
    warnings = _as_teacher(given, folder, student, config) if key == TEACHER else _as_scorer(given, model)
    if key == TEACHER and name == config.model.name and not (config.model.from_scratch or config.model.revision):
        warnings.append(Problem(key, "is the student itself, so there is little to learn. Choose a stronger model."))
    assert model.auto_class
    return FrozenModel(
        name=str(adapter.folder) if adapter else name,
        source=source,
        adapter=adapter.source if adapter else None,
        is_kept=is_ours or adapter is not None,
        **model.model_dump(include={"auto_class", "parameters", "hidden_size", "embedding_rows", "max_positions"}),
    ), warnings


def _model_in(given: str, root: Path, key: str) -> str:
    """A run stands for its best checkpoint or, with no scores, its newest."""
    folder = root / given if is_plain_name(given) else Path(given)
    if not folder.is_absolute() and not is_plain_name(given):
        return given
    if is_plain_name(given) and not is_run(folder) and (named := _runs_named(given, root)):
        if len(named) > 1:
            raise refusal(key, f"{given} names {len(named):,} runs. Give the id of one, such as {named[0].id}.")
        folder = named[0].path
    if is_run(folder):
        spec = (run := RunFolder(folder.absolute())).spec()
        if not (whole := [each for each in list_checkpoints(run, spec) if each.ok is not False]):
            raise refusal(key, f"the run {given} has no whole checkpoint yet. Wait for one, or choose another.")
        return (best_of(whole, spec) or whole[-1]).model_dir
    return str(folder / MODEL_FOLDER) if Path(given).is_absolute() and (folder / MANIFEST_FILE).is_file() else given


def _runs_named(name: str, root: Path) -> list[RunFolder]:
    found = []
    for run in run_folders(root):
        with suppress(InputError):
            found += [run] * (run.spec().name == name)
    return found


def _as_teacher(given: str, folder: Path, student: Path, config: RunConfig) -> list[Problem]:
    own, teachers = read_description(student), read_description(folder)
    ours, theirs = (Tokens(*each).tokenizer.get_vocab() for each in ((student, own), (folder, teachers)))
    if ours != theirs:
        odd = sorted({token for token, _ in ours.items() ^ theirs.items()}, key=lambda token: ours.get(token, 0))
        raise refusal(
            TEACHER,
            f"{given} has another vocabulary than the student: {counted(len(theirs), 'token')} against {len(ours):,}, "
            f"and they differ in {first_listed([f'{token!r:.40}' for token in odd], 3)}. Their distributions cannot be "
            "compared. Choose a teacher with the student's tokenizer, or train with sft on answers that it wrote.",
        )
    if teachers.chat_template and (config.model.chat_template or teachers.chat_template != own.chat_template):
        message = "may have learned another chat template, but reads the student's tokens. Check that the two agree."
        return [Problem(TEACHER, message)]
    return []


def _as_scorer(given: str, model: ModelDescription) -> list[Problem]:
    if len(model.head_labels) != 1:
        raise refusal(REWARD_MODEL, f"{given} has no head that gives one score. Train one with the reward task.")
    if not model.chat_template:
        raise refusal(REWARD_MODEL, f"{given} has no chat template to write a chat with. Choose another.")
    return []


def length_problems(config: RunConfig, frozen: FrozenModel | None, longest: int) -> list[Problem]:
    """Errors for a teacher. A reward model's input is cut instead, so for that they are warnings."""
    if not frozen or longest <= (positions := frozen.max_positions or longest):
        return []
    message = f"has {positions:,} positions, but a row may have {longest:,} tokens"
    shorter = f"data.max_length{f' or {config.task_spec.section}.max_new_tokens' * bool(config.sampling)}"
    effect = ", whose end it would not see" * (frozen_key(config) == REWARD_MODEL)
    return [Problem(frozen_key(config), f"{message}{effect}. Lower {shorter}.")]
