"""The model card that is saved in each checkpoint, and so travels with every copy and download of it."""

import contextlib
import json
import re
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from trainwright.backend.checkpoints.base.agreement import TEMPLATE_FILE
from trainwright.backend.checkpoints.base.lineage import LINEAGE_FILE, Lineage, in_words, lineage_at
from trainwright.backend.checkpoints.gguf.report import GgufReport
from trainwright.backend.checkpoints.manifest import Manifest, TrainerState
from trainwright.backend.checkpoints.outputs import Loading, read_recorded
from trainwright.backend.checkpoints.salvage import StandInSpec
from trainwright.backend.checkpoints.serving.entries import Serving
from trainwright.backend.checkpoints.serving.forms import serving_folder, serving_gguf
from trainwright.backend.config.tasks import reward_name
from trainwright.backend.data.tokenize.templates import NAMED_TEMPLATES
from trainwright.backend.errors import InputError, in_brief
from trainwright.backend.store.files import read_record, write_record
from trainwright.backend.store.records import DataFile, RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import Stage
from trainwright.backend.units import counted, first_listed, listed, number

CARD_FILE = "README.md"

# Named one by one, so that a section with a secret in it, such as a webhook's address, cannot slip in.
_RECIPE = ("seed", "task", "model", "data", "lora", "preference", "train")
_VERSIONS = "\n## Versions\n"
_MOST_TARGETS, _MOST_SOURCES = 20, 8
_TORCH_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_NOT_ALONE = (
    "peft reads the head's size, its labels, the problem type and the pad token from the base model, never from this "
    "folder, so the code gives them. A merged export loads from its folder alone."
)
_LIBRARIES = ("trainwright", "torch", "transformers", "peft", "tokenizers", "safetensors")


def _card(
    spec: RunSpec,
    progress: TrainerState,
    scores: dict[str, float | None],
    loading: Loading,
    lineage: Lineage,
    merged: bool,
    serving: Serving,
) -> str:
    """Whatever a user typed appears only inside code, where no reader renders it as a link, an image or HTML."""
    before = lineage.model_copy(update={"stages": lineage.stages[:-1]})
    parent = before.of_base.parent
    adapter = spec.recipe.adapter and not merged
    kind = "a LoRA adapter" if adapter else "a LoRA adapter merged into its base" if merged else "a whole model"
    front: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": ["trainwright"]}
    if lineage.revision and not lineage.from_scratch and _is_hub_id(lineage.original):
        front["base_model"] = lineage.original
        if parent:  # Or the Hub would offer an adapter as one for the original model.
            front["base_model_relation"] = "finetune"
    origin = f"from the result of {in_words(parent, as_code)}" if parent else _origin(lineage)
    if (start := spec.recipe.adapter and spec.recipe.adapter.start) and not (before.parent and before.parent.continued):
        commit = f" at commit {as_code(start.revision)}" if start.revision else ""
        origin += f" and the adapter {_named(start.name)}{commit}"
    total = "" if isinstance(spec, StandInSpec) else f" of {spec.recipe.steps:,}"
    sections = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# {as_code(spec.name)}",
        f"{spec.config.task_spec.title}: {kind}, trained {origin}. Saved at step {progress.step:,}{total}, "
        f"after {counted(progress.tokens_seen, 'token')}.",
        *_learned_from(spec),
        *(_stages(lineage) if before.parent else []),
        "## How to load it",
        *([_only_on(parent)] if parent and adapter else []),
        _block("python", _loading_code(spec, loading, bool(adapter), bool(parent))),
        *[_NOT_ALONE] * bool(adapter and loading.labels),
        *_use(spec, loading),
        *_quantized_base(loading, bool(adapter)),
        *_serving(serving),
        *(_lost_record(scores) if isinstance(spec, StandInSpec) else _training(spec, scores)),
        "## Versions",
        "\n".join(f"- {name} {found}" for name in _LIBRARIES if (found := _version(name))),
    ]
    return "\n\n".join(sections) + "\n"


def _learned_from(spec: RunSpec) -> list[str]:
    """Its rewards or its teacher."""
    grpo, distill = spec.config.grpo, spec.config.distill
    if distill.teacher:
        on = "its own samples" if distill.on_policy else "the data's replies"
        return [f"Its teacher was {_frozen_model(spec, distill.teacher)}, by {distill.kl} KL on {on}."]
    rewards = [
        as_code(reward_name(given)) + f" (weight {weight:g})" * bool(grpo.reward_weights)
        for given, weight in zip(grpo.rewards, grpo.weights, strict=True)
    ]
    model = f" The reward model was {_frozen_model(spec, grpo.reward_model)}." if grpo.reward_model else ""
    return [f"Its samples were rewarded by {listed(rewards)}.{model}"] if rewards else []


def _frozen_model(spec: RunSpec, given: str) -> str:
    frozen = spec.recipe.frozen_model
    if frozen and (revision := (frozen.adapter or frozen.source).revision):
        return f"{as_code(_public_name(spec, given))} at commit {as_code(revision)}"
    if frozen:
        with contextlib.suppress(InputError, OSError, IndexError):  # A checkpoint's folder is only called "model".
            stage = read_record(Path(frozen.name) / LINEAGE_FILE, Lineage).stages[-1]
            return f"the result of {in_words(stage, as_code)}"
    return as_code(_public_name(spec, given))


def _public_name(spec: RunSpec, given: str) -> str:
    """Of the teacher or the reward model. A relative path can look like a Hub id, but has no commit."""
    frozen = spec.recipe.frozen_model
    return frozen.name if frozen and (frozen.adapter or frozen.source).revision else Path(given).name


def _training(spec: RunSpec, scores: dict[str, float | None]) -> list[str]:
    data, validated = spec.data, counted(spec.data.eval_rows, "validation row")
    amount = (
        f"{counted(data.train_rows, 'training row')} of {counted(data.train_tokens, 'token')} in all, "
        f"{data.target_tokens:,} of them trained on."
    )
    if sampling := spec.config.sampling:
        validated = f"its own answers to {counted(spec.rows_scored(spec.recipe.metric), 'validation prompt')}"
        each_prompt = (
            f"{counted(sampling.generations, 'sample')} of at most {counted(sampling.max_new_tokens, 'token')}"
        )
        amount = f"{counted(data.train_rows, 'training prompt')}, each with {each_prompt} an epoch."
    files = [*_files("Training", data.train_files), *_files("Evaluation", data.eval_files)]
    files += [f"- Each epoch: {source.describe(name=as_code(Path(source.path).name))}" for source in data.mixture]
    code = [f"- Reward {as_code(name)}, SHA-256 `{sha256}`" for name, sha256 in spec.recipe.reward_sha256.items()]
    return [
        "## Scores",
        _scores(scores, f"On {validated}:"),
        "## Recipe",
        _block("yaml", yaml.safe_dump(_recipe(spec), sort_keys=False)),
        *([f"Its run was extended after step {each.step:,}. {each.schedule}"] if (each := spec.extension) else []),
        "## Data",
        amount,
        "\n".join([*files, *code]),
    ]


def _lost_record(scores: dict[str, float | None]) -> list[str]:
    lost = "The run's record was lost before this export, so its recipe and data are not known."
    return ["## Scores", _scores(scores, "On the validation rows:"), "## Recipe", lost]


def _scores(scores: dict[str, float | None], heading: str) -> str:
    lines = [f"- {name}: {number(score)}" for name, score in scores.items()]
    return "\n".join([heading, "", *lines]) if lines else "This step was not evaluated."


def _is_hub_id(name: str | None) -> bool:
    """The Hub refuses a card with any other `base_model`, and a lineage may have come with a stranger's folder."""
    from huggingface_hub.utils import HFValidationError, validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return name is not None


def _origin(lineage: Lineage) -> str:
    if lineage.original is None:
        return "from scratch" if lineage.from_scratch else "from a model that was not recorded"
    commit = f" at commit {as_code(lineage.revision)}" if lineage.revision else ""
    return f"from {'scratch, with the architecture of ' * lineage.from_scratch}{_named(lineage.original)}{commit}"


def _named(model: str) -> str:
    """Cards get published, so a folder gives only its last part."""
    return as_code(Path(model).name if Path(model).is_absolute() else model)


def _stages(lineage: Lineage) -> list[str]:
    lines = []
    for count, stage in enumerate(lineage.stages, 1):
        words = in_words(stage, as_code) + (f" of {stage.total_steps:,}" if stage.total_steps else "")
        method = stage.method and {"lora": "LoRA", "full": "full fine-tuning"}[stage.method]
        data = stage.data and f"on {first_listed([*map(as_code, stage.data)], _MOST_SOURCES)}"
        facts = ", ".join(fact for fact in (stage.task and as_code(stage.task), method, data) if fact)
        if stage.inherited_steps:
            how = f" It extends stage {count - 1}, with the same weights, optimizer state and data order."
        else:
            is_same = count > 1 and lineage.stages[count - 2].continued
            how = f" It trains the adapter of stage {count - 1} further, with a fresh optimizer." * is_same
        lines.append(f"{count}. {words[0].upper()}{words[1:]}{': ' * bool(facts)}{facts}.{how}")
    merging = ", with any adapter merged" * (not any(stage.continued for stage in lineage.stages))
    began = f"Training began {_origin(lineage)}. Each stage went on from the one before{merging}."
    return ["## Lineage", began, "\n".join(lines)]


def _only_on(parent: Stage) -> str:
    return (
        f"This adapter fits only the result of {in_words(parent, as_code)}. peft would load it onto the original model "
        "without an error, and give other outputs than were trained. On another machine, set `base_folder` to an "
        "export of that result, merged if it is an adapter. A merged export of this adapter needs no base."
    )


def _use(spec: RunSpec, loading: Loading) -> list[str]:
    """What someone must know to give the model its input and read its outputs."""
    outputs, pixels = spec.data.outputs, spec.config.data.max_image_pixels
    facts = {
        "It takes a pair of texts: `tokenizer(first, second, truncation=True)`.": loading.takes_pairs,
        "Each output is a label of its own, which applies where its sigmoid is above 0.5.": spec.data.multi_label,
        'Its output is the score: give a pipeline `function_to_apply="none"`.': loading.problem_type == "regression",
        'Give a pipeline running text and `aggregation_strategy="first"`.': spec.config.task_spec.head == "tagger",
        "It was trained on text. For images, load `AutoProcessor.from_pretrained(folder)`.": loading.has_processor
        and not loading.trained_on_images,
        "Give it chats with images through `processor.apply_chat_template`. Training turned each image upright by its "
        f"EXIF orientation, put what is transparent on white, and scaled it down to {pixels:,} "
        "pixels at most; do the same.": loading.trained_on_images,
        "Its head started as the base model's own.": outputs and outputs.kept,
    }
    return [" ".join(found)] if (found := [fact for fact, holds in facts.items() if holds]) else []


def _quantized_base(loading: Loading, adapter: bool) -> list[str]:
    if (form := loading.published) is None:
        return []
    used = "as they are stored" if form.packed else "dequantized"
    words = f"The base model was published in {form.name}, and training used its weights {used}."
    if adapter and not (form.packed or form.stock_config):
        words += (
            " The code above leaves them to that form's own kernels, which may need a GPU and give slightly other "
            "outputs. A merged export is a plain model with exactly the weights that were trained on."
        )
    return [words]


def gguf_section(report: GgufReport) -> str:
    """The part of a GGUF export's card that says how to serve it, from its heading on."""
    return "\n\n".join(_serving(serving_gguf(report)))


def _serving(serving: Serving) -> list[str]:
    if not serving.entries:
        return []
    parts = ["## How to serve it"]
    if serving.offered:
        parts.append("Run a command in this file's folder, for an OpenAI-compatible endpoint on 127.0.0.1.")
    for entry in serving.offered:
        run = "Trainwright's tests run these lines" if entry.tested else "**Not run** by Trainwright's tests"
        parts += [f"### {entry.title}", f"{run}. {entry.note}".strip()]
        parts += [f"**Warning.** {as_code(each)}" for each in entry.warnings]
        parts += [_block("sh", f"{entry.command}\n"), _block("py", f"{entry.client}\n")]
    others = "\n".join(f"- {words}" for words in serving.withheld_in_words)
    return [*parts, *["### Other engines"] * bool(serving.offered), others]


def write_card(
    model: Path, run: RunFolder, spec: RunSpec, progress: TrainerState, scores: dict[str, float | None]
) -> None:
    """With the lineage that it tells, into a folder that has its recorded outputs and its weights."""
    write_record(model / LINEAGE_FILE, lineage := lineage_at(run, spec, progress.step), durable=False)
    try:
        serving = serving_folder(model, spec.name, for_card=True)
    except Exception as error:  # Whatever it is, it must not cost the run its checkpoint.
        warnings.warn(f"The model card does not say how to serve the model ({in_brief(error)}).", stacklevel=1)
        serving = Serving()
    card = _card(spec, progress, scores, read_recorded(model).loading, lineage, False, serving)
    (model / CARD_FILE).write_text(card, encoding="utf-8")


def export_card(source: Path, spec: RunSpec, manifest: Manifest, merged: bool, note: str) -> str:
    """For an export of the model folder `source`, with that folder's lineage and base."""
    recorded, lineage = read_recorded(source), read_record(source / LINEAGE_FILE, Lineage)
    spec = spec.model_copy(update={"model": recorded.base or spec.model})
    serving = serving_folder(source, spec.name, for_card=True, merged=merged)
    card = _card(spec, manifest.progress, manifest.scores, recorded.loading, lineage, merged, serving)
    saved = (source / CARD_FILE).read_text(encoding="utf-8")  # Its versions are those that trained the model.
    return f"{card.rpartition(_VERSIONS)[0]}\n## Export\n\n{note}\n{_VERSIONS}{saved.rpartition(_VERSIONS)[2]}"


def _recipe(spec: RunSpec) -> dict[str, Any]:
    """With each `auto` resolved. Cards get published, so the data's paths and the cluster's set-up stay out."""
    config, recipe, compute = spec.config.model_dump(mode="json", exclude_none=True), spec.recipe, spec.compute
    train = {key: value for key, value in config["train"].items() if key != "epochs"}
    shown = {key: value for key, value in config.items() if key in _RECIPE} | {
        "model": {key: value for key, value in config["model"].items() if key not in ("name", "base", "chat_template")},
        "data": {"max_length": recipe.max_length, "shuffle": config["data"]["shuffle"]}
        | ({"packing": True} if spec.config.data.packing else {}),
        "train": train | recipe.model_dump(include={"steps", "learning_rate", "warmup_steps"}),
    }
    if template := spec.config.model.chat_template:  # Any other is Jinja text or a path.
        shown["model"]["chat_template"] = template if template in NAMED_TEMPLATES else TEMPLATE_FILE
    if section := spec.config.task_spec.section:
        own = config[section]
        shown[section] = own | {key: _public_name(spec, own[key]) for key in ("teacher", "reward_model") if key in own}
        shown[section] |= {"rewards": [*map(reward_name, own["rewards"])]} if "rewards" in own else {}
    if recipe.adapter:
        shown["lora"] = config["lora"] | recipe.adapter.model_dump(include={"rank", "alpha", "dropout", "targets"})
        if len(recipe.adapter.targets) > _MOST_TARGETS:  # Full names, which adapter_config.json lists.
            shown["lora"]["targets"] = config["lora"]["targets"]
    return shown | {"compute": compute.model_dump(include={"precision", "strategy", "processes", "nodes"})}


def _loading_code(spec: RunSpec, loading: Loading, adapter: bool, on_result: bool) -> str:
    trust = ", trust_remote_code=True" if spec.config.model.trust_remote_code else ""
    auto: str = loading.auto_class
    peft, imported, lines = [], [auto], [f"model = {auto}.from_pretrained(folder{trust})"]
    if adapter:
        imported, lines, options = _base_options(spec, loading)
        # `AutoPeftModel` takes no other base, and grows the embeddings only to the tokenizer's length.
        own_rows = isinstance(spec, StandInSpec) or (spec.recipe.adapter and spec.recipe.adapter.embedding_rows)
        if loading.labels and not on_result and not (loading.grown_rows and own_rows):
            peft = [auto.replace("AutoModel", "AutoPeftModel")]
            lines.append(f"model = {peft[0]}.from_pretrained(folder{options}{trust})")
            lines.append(f"model.config.get_text_config().pad_token_id = {loading.pad_token_id}")
        else:
            peft = [*["PeftConfig"] * (is_local := on_result or not spec.model.revision), "PeftModel"]
            imported += [auto, *["GenerationConfig"] * loading.generates]
            lines += _onto_base(spec, loading, options + trust, is_local)
    imported += ["AutoTokenizer", *["AutoProcessor"] * loading.trained_on_images]
    start = [
        *[f"from peft import {', '.join(peft)}"] * adapter,
        f"from transformers import {', '.join(sorted(imported))}",
        "",
        'folder = "."  # The folder that holds this file.',
        f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})",
        *[f"processor = AutoProcessor.from_pretrained(folder{trust})"] * loading.trained_on_images,
    ]
    return "\n".join([*start, *lines, ""])


def _base_options(spec: RunSpec, loading: Loading) -> tuple[list[str], list[str], str]:
    """What makes an adapter's base load as it was trained: transformers' names, the lines before, and the arguments."""
    imported, lines, options = list[str](), [], ""
    quantize, dtype = spec.config.model.quantize, _TORCH_TYPES[spec.compute.precision]
    if loading.labels:
        lines.append(f"labels = dict(enumerate({loading.labels!r}))")
        options += ", id2label=labels, ignore_mismatched_sizes=True"
        options += f", problem_type={kind!r}" if (kind := loading.problem_of(spec.config.task)) else ""
    if published := loading.published:  # Its own config says how it is quantised.
        imported += filter(None, [published.stock_config])
        options += f", dtype={dtype!r}"
        options += f", quantization_config={published.stock_config}(dequantize=True)" * bool(published.stock_config)
    elif quantize != "none":  # The adapter was trained to suit the rounded weights.
        nf4 = f"bnb_4bit_quant_type='nf4', bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype={dtype!r}"
        whole = f", llm_int8_skip_modules={loading.left_whole!r}" if loading.left_whole else ""
        kept = nf4 if quantize == "4bit" else "llm_int8_threshold=0.0"
        imported.append("BitsAndBytesConfig")
        lines.append(f"quantization = BitsAndBytesConfig(load_in_{quantize}=True, {kept}{whole})")
        options += f", dtype={dtype!r}, quantization_config=quantization"
    elif spec.compute.precision == "fp32":  # Or it would take the type that the base is stored in.
        options += f", dtype={dtype!r}"
    return imported, lines, options


def _onto_base(spec: RunSpec, loading: Loading, options: str, is_local: bool) -> list[str]:
    """Cards get published, so the folder of a base is read from the adapter's config."""
    lines = ["base_folder = PeftConfig.from_pretrained(folder).base_model_name_or_path"] * is_local
    base = "base_folder" if is_local else repr(spec.model.name)
    base += f", revision={spec.model.revision!r}" if spec.model.revision else ""
    lines.append(f"base = {loading.auto_class}.from_pretrained({base}{options})")
    if loading.labels:
        lines.append(f"base.config.get_text_config().pad_token_id = {loading.pad_token_id}")
    if loading.grown_rows:
        lines.append(f"base.resize_token_embeddings({loading.grown_rows})")
    if loading.generates:  # peft does not read it, and the base model's may lack the stop token.
        lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)")
    return [*lines, "model = PeftModel.from_pretrained(base, folder)"]


def _files(role: str, files: list[DataFile]) -> list[str]:
    return [f"- {role} file {as_code(Path(file.path).name)}, SHA-256 `{file.sha256}`" for file in files]


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def as_code(text: str) -> str:
    visible = "".join(letter if letter.isprintable() else json.dumps(letter)[1:-1] for letter in text)
    fence, gap = _fence(visible, 1), " " * ("`" in visible)
    return f"{fence}{gap}{visible}{gap}{fence}"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}{_fence(text, 3)}"
