"""Finding a model, and getting its description from the cache or from a short core process."""

import hashlib
import json
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from trainwright.backend.checkpoints.base.adapter import ADAPTER_FOLDER, copy_adapter, taken_files
from trainwright.backend.checkpoints.base.contents import can_be_completed
from trainwright.backend.checkpoints.base.download import download_weights
from trainwright.backend.checkpoints.base.identity import settings_of, weights_fingerprint
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE
from trainwright.backend.checkpoints.verify.gguf_folder import require_no_gguf
from trainwright.backend.config.schema import ModelConfig, RunConfig
from trainwright.backend.data.holds import STARTING_POINTS
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.store.files import FORMAT_VERSION, building
from trainwright.backend.store.model_description import (
    DESCRIPTION_VERSION,
    ModelDescription,
    ModelSource,
    read_description,
)
from trainwright.backend.store.records import Recipe
from trainwright.backend.workers import WorkerError, ask


class Described(BaseModel):
    """The answer of the process that writes a description."""

    obstacle: str | None = None
    """Why the model cannot be used, as the end of a sentence."""
    wrong_task: bool = False
    unsuited: bool = False
    """Whether the architecture is at fault, so that nothing can be mended."""
    key: str | None = None
    """The setting that is at fault, unless it is the model."""


def locate_model(model: ModelConfig) -> ModelSource:
    folder = Path(model.name)
    if not folder.is_absolute():
        return ModelSource(name=model.name, revision=_hub_commit(model))
    if not (model.from_scratch and (folder / "config.json").is_file()):
        require_no_gguf(folder, "model.name")
    if not (folder / "config.json").is_file():
        cause = "is not a folder" if not folder.is_dir() else "has no config.json"
        if (folder / "model").is_dir():
            raise refusal("model.name", f"{folder} has no config.json. Did you mean {folder / 'model'}?")
        if (folder / "adapter_config.json").is_file():
            raise refusal("model.name", f"{folder} holds only an adapter, where a whole model is needed.")
        raise refusal("model.name", f"{folder} {cause}. Give a model folder, or a hub id such as owner/model.")
    if not model.from_scratch and (folder / "adapter_config.json").exists():
        raise refusal(
            "model.name",
            f"{folder} holds adapter_config.json beside its config.json, so transformers would load it as a frozen "
            "adapter. If the model was merged, move adapter_config.json and any adapter_model file out of the folder; "
            "if not, merge it first, or name its base model.",
        )
    if not model.from_scratch and not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise refusal("model.name", f"{folder} has no weights. Add them, or set model.from_scratch.")
    return ModelSource(
        name=model.name, revision=None, fingerprint=weights_fingerprint(folder), settings=settings_of(folder)
    )


def scratch_problems(model: ModelConfig) -> tuple[list[Problem], list[Problem]]:
    """Errors and warnings, for a config that would throw away weights that were trained here."""
    folder = Path(model.name)
    if not (model.from_scratch and folder.is_absolute() and (folder / OUTPUTS_FILE).exists()):
        return [], []
    message = f"would start from random weights, not from the trained ones in {folder}. Turn it off."
    problem = Problem("model.from_scratch", message, ("model.from_scratch=false",))
    return ([problem], []) if STARTING_POINTS in folder.parts else ([], [problem])


def model_warnings(model: ModelDescription) -> list[Problem]:
    if not model.assumed_language:
        return []
    message = (
        f"its tokenizer has no tgt_lang, so targets are marked as {model.assumed_language}, like the sources. To "
        "translate, set src_lang and tgt_lang in the tokenizer_config.json of a copy of the model."
    )
    return [Problem("model.name", message)]


def fetch_weights(source: ModelSource) -> None:
    """For nodes that have no network. They must share the Hugging Face cache."""
    if source.revision is not None:
        download_weights(source.name, source.revision)


def fetch_models(config: RunConfig, source: ModelSource, recipe: Recipe) -> None:
    """All that a run loads."""
    if not config.model.from_scratch:
        fetch_weights(source)
    if recipe.frozen_model:
        fetch_weights(recipe.frozen_model.source)


def _hub_commit(model: ModelConfig) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        # The file lands in a folder named for its commit. Without a network, the last one downloaded is used.
        return Path(hf_hub_download(model.name, "config.json", revision=model.revision, etag_timeout=3)).parent.name
    except errors.RevisionNotFoundError:
        raise refusal("model.revision", f"{model.name} has no such branch, tag or commit. Check its page.") from None
    except errors.GatedRepoError:
        cause = "is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    except errors.HFValidationError:
        cause = "is neither a folder nor a hub id. Give a model folder, or an id such as owner/model"
    except errors.RemoteEntryNotFoundError:
        cause = "has no config.json, so it is not a transformers model. Choose another"
    except errors.RepositoryNotFoundError:
        cause = "is neither a folder nor a model on the hub. Check the spelling; for a private one, run `hf auth login`"
    except OSError:
        cause = "is not a folder, and the hub did not provide it. Check the spelling, the network and `hf auth login`"
    at_revision = f" (at model.revision {model.revision})" if model.revision else ""
    raise refusal("model.name", f"{model.name}{at_revision} {cause}.")


def description_folder(source: ModelSource, config: RunConfig, cache: Path, adapter: Path | None = None) -> Path:
    """Where the description is cached, under a name that changes with anything that could change it."""
    local = sorted(Path(source.name).iterdir()) if source.revision is None else []
    local += taken_files(adapter) if adapter else []
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in local if path.is_file()]
    trust = config.model.trust_remote_code
    key = [
        FORMAT_VERSION,
        DESCRIPTION_VERSION,
        version("transformers"),
        source.name,
        source.revision,
        files,
        trust,
        config.model.processor_kwargs,
        config.task_spec.head,
        config.task_spec.adds_special_tokens,
        *([str(adapter)] if adapter else []),
    ]
    return cache / "models" / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def describe_into(folder: Path, source: ModelSource, config: RunConfig, adapter: Path | None = None) -> None:
    """With an `adapter`, the description has a copy of it, and its tokenizer, embeddings' size and head."""
    pinned = config.model.model_copy(update={"name": source.name, "revision": source.revision, "chat_template": None})
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        try:
            missing = read_description(folder).image_support.missing_package
            if not (missing and find_spec(missing)) and not can_be_completed(folder, source):
                return
        except InputError:  # Not there yet, or damaged: it is only a cache.
            pass
        shutil.rmtree(folder, ignore_errors=True)
        with building(folder) as draft:
            if adapter:
                copy_adapter(adapter, draft / ADAPTER_FOLDER)
            try:
                answer = ask("describe", Described, draft, config.task, pinned.model_dump_json())
            except WorkerError as error:
                answer = Described(obstacle=str(error))
            if answer.key:
                raise refusal(answer.key, f"cannot be applied to {source.name}: {answer.obstacle}. Change the key.")
            if answer.obstacle:
                advice = ", or choose another model." if answer.wrong_task else ". Mend it or choose another."
                advice = ". Choose another model." if answer.unsuited else advice
                raise refusal("model.name", f"{source.name} cannot be used: {answer.obstacle:.400}{advice}")
