"""From what a caller names to the job of an evaluation, which may run in another folder."""

import json
import os
import time
from pathlib import Path

from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.checkpoints.verify.gguf_folder import require_no_gguf
from trainwright.backend.checkpoints.verify.verification import locate
from trainwright.backend.config.documents import flattened
from trainwright.backend.config.loading import is_hub_data, load_config
from trainwright.backend.config.tasks import is_custom_metric, is_reward_score
from trainwright.backend.errors import not_utf8, refusal, spelt_out
from trainwright.backend.manager.evaluation.arguments import Arguments, Target
from trainwright.backend.manager.jobs.folder import JobSpec
from trainwright.backend.manager.scheduling.needs import need_to_evaluate
from trainwright.backend.paths import user_path
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import first_listed


def folder_target(path: Path, step: object, step_key: str) -> Target:
    require_no_gguf(path)
    if step is not None:
        raise refusal(step_key, f"chooses among a run's checkpoints, but {path} is one model. Leave it out.")
    return Target(name=_storable(str(locate(path).model), "target"))


def _storable(text: str, key: str) -> str:
    if spelt_out(text) != text:
        raise refusal(key, not_utf8(text))
    return text


def data_named(place: str | os.PathLike[str]) -> str:
    if not (name := os.fspath(place)):
        raise refusal("data", "is empty. Give the path of a file of rows.")
    on_hub = is_hub_data(name) and not Path(name.split("/")[0]).exists()
    return name if on_hub else _storable(os.path.normpath(user_path(name).absolute()), "data")


def metric_named(name: str) -> str:
    file, _, function = name.rpartition(":")
    is_code = is_custom_metric(name) and (not is_reward_score(name) or Path(file).exists())
    return _storable(f"{user_path(file).absolute()}:{function}" if is_code else name, "metric")


def override_named(override: str) -> str:
    """With the paths of its rewards or its second model made absolute."""
    if (key := override.partition("=")[0]) not in ("grpo.rewards", "grpo.reward_model", "distill.teacher"):
        return override
    if not (value := flattened(load_config({}, [override]).config.model_dump())[key]):
        return override
    return f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def job_for(asked: Arguments) -> JobSpec:
    target, files = asked.target, [Path(each).name for each in asked.data]
    subject = f"step {target.step:,}" if target.step is not None else target.name
    title = f"Evaluate {subject} on {first_listed(files, 2) if files else 'its validation rows'}"
    spec = JobSpec(kind="evaluate", title=title, created_at=time.time(), step=target.step, work="the evaluation")
    models = [
        Path(each.name) if each.step is None else RunFolder(Path(each.name)).checkpoint(each.step) / MODEL_FOLDER
        for each in filter(None, (target, asked.against))
    ]
    if target.step is not None:
        spec.run_id, spec.holds_checkpoint = Path(target.name).name, True
    spec.model_dir = str(models[0]) if models[0].is_absolute() else None
    spec.uses, spec.device = [*map(str, models), *asked.data], need_to_evaluate(models, asked.cpu).device
    return spec
