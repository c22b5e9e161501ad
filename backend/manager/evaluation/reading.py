"""A file's rows as the tokens that one model is given: by the very code, template and limits of its training."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from trainwright.backend.checkpoints.verify.model_files import read_settings
from trainwright.backend.config.documents import flattened
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.config.task_sections import REWARD_KEYS
from trainwright.backend.config.tasks import TASKS, TaskSpec
from trainwright.backend.data.rows import DataError, blamed_on
from trainwright.backend.data.schemas.label_forms import form_of, labels_in
from trainwright.backend.data.sources import Found
from trainwright.backend.data.tokenize.cache import Tokeniser
from trainwright.backend.data.tokenize.encoding import Encoder
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.data.tokenize.vocabulary import Tokens
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.manager.evaluation.arguments import ONLY_FOR_TRAINING, Arguments
from trainwright.backend.manager.evaluation.subjects import Subject, labels_of, settings_in
from trainwright.backend.preflight.data import layout_of, make_encoder, with_samples
from trainwright.backend.preflight.feedback.frozen import find_frozen, frozen_key, length_problems
from trainwright.backend.preflight.feedback.keeping import keep_feedback
from trainwright.backend.preflight.feedback.rewards import check_rewards
from trainwright.backend.preflight.labels import names_in
from trainwright.backend.preflight.models import describe_into, description_folder, fetch_weights
from trainwright.backend.preflight.recipe import resolve_recipe
from trainwright.backend.preflight.sources import find_data
from trainwright.backend.scoring.rewards.functions import changed_reward, kept_rewards
from trainwright.backend.store.files import link_tree, write_record
from trainwright.backend.store.model_description import ModelSource, Outputs, read_description
from trainwright.backend.store.records import Compute, DataFile, DataSummary, Estimate, Recipe, RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.seals import damaged_tokens
from trainwright.backend.units import first_listed

_MICRO_BATCH_TOKENS = 1280
_GENERAL_TASKS = ("sft", "pretrain")
"""What else a file may be read as for a causal model, so that a general one can show what was forgotten."""


@dataclass(frozen=True)
class Tokenized:
    """One file, for one model."""

    reader: "Reader"
    config: RunConfig
    encoder: Encoder
    rows: TokenRows
    file: DataFile
    source: Found | None = None
    """None for a run's own validation rows."""
    passed_over: Sequence[str] = ()
    """Why some files of a folder were not read."""

    def select(self, rows: list[int]) -> Self:
        return replace(self, rows=self.rows.select(np.array(rows, dtype=np.int64)))

    @property
    def task(self) -> TaskSpec:
        return self.config.task_spec.given(self.reader.multi_label)

    def lay_out(self, folder: Path) -> Path:
        """As a run's folder, which is what a task opens."""
        run, rows, model = RunFolder(folder), self.rows, read_description(self.reader.description)
        labels, outputs = self.reader.outputs(self.config, rows)
        data = DataSummary(
            **rows.summary.model_dump(include=set(DataSummary.model_fields) - {"labels"}),
            train_files=[self.file],
            eval_files=[],
            train_rows=len(rows),
            eval_rows=0,
            train_tokens=int(rows.lengths.sum()),
            target_tokens=int(rows.targets.sum()),
            longest_row=int(rows.lengths.max()),
            labels=labels,
            outputs=outputs,
            rows_with_images=int(np.count_nonzero(rows.image_counts)),
            most_images=int(rows.image_counts.max()),
            most_image_tokens=int(rows.image_tokens.max()),
        )
        data = with_samples(data, self.config.sampling) if self.config.sampling else data
        recipe = resolve_recipe(self.config, model, None, self.encoder, data)
        recipe = self.reader.with_feedback(self.config, rows, recipe, data.longest_row)
        alone = {"gpus": [], "nodes": 1, "processes": 1, "threads": 1, "strategy": "ddp", "reasons": {}}
        plain = {"activation_checkpointing": False, "compile": False, "micro_batch_tokens": _MICRO_BATCH_TOKENS}
        spec = RunSpec(
            name=self.reader.subject.candidate.name,
            created_at=time.time(),
            config=self.config,
            model=ModelSource(name=self.config.model.name, revision=None),
            data=data,
            recipe=keep_feedback(run, self.config, recipe),
            # The core's process puts in the device that it is given, and the precision for that.
            compute=Compute.model_validate({"device": "cpu", "precision": "fp32"} | alone | plain),
            estimate=Estimate(
                peak_bytes=0, available_bytes=None, parts={}, checkpoint_bytes=0, disk_bytes=0, parameters=0
            ),
        )
        link_tree(self.reader.description, run.base_model)
        rows.copy_to(run.data("train"))
        write_record(run.spec_file, spec, durable=False)
        return folder


class Reader:
    def __init__(
        self, subject: Subject, asked: Arguments, root: Path, cache: Path, lead: "Reader | None" = None
    ) -> None:
        """The model beside the evaluated one reads with its own tokenizer and template, and else as its `lead`."""
        self.subject, self._asked, self._root, self._cache = subject, asked, root, cache
        maker = self._maker = subject.run or next(reversed(subject.makers), None)
        self._trained = maker.spec() if maker else None
        self._lead = lead or self
        self.task: str = lead.task if lead else asked.settings.task if asked.overridden("task") else subject.task
        if TASKS[self.task].section and not (self._led_by or asked.overridden("task")):
            self.task = _GENERAL_TASKS[0]  # Its rewards or its teacher are not known without its run.
        if (subject.recorded or lead) and TASKS[subject.task].head != TASKS[self.task].head:
            message = f"{subject.candidate.name} is a model for {subject.task}, and cannot be scored by {self.task}."
            raise refusal("against" if lead else "task", f"{message} Choose another.")

    @property
    def _led_by(self) -> RunSpec | None:
        """The run that trained the evaluated model for this task."""
        trained = self._lead._trained
        return trained if trained and trained.config.task == self.task else None

    def _feedback(self) -> dict[str, Any]:
        """The rewards or the teacher of that run, as it keeps them."""
        if not (trained := self._led_by) or not (run := self._lead._maker):
            return {}
        config, frozen = trained.config, trained.recipe.frozen_model
        grpo = config.grpo.model_dump(exclude=ONLY_FOR_TRAINING) | {"rewards": kept_rewards(run, config)}
        keys = flattened({"grpo": grpo, "distill": config.distill.model_dump()})
        keys |= {frozen_key(config): str(run.frozen_model)} if frozen and frozen.is_kept else {}
        if self._asked.overridden("grpo.rewards"):
            keys |= {f"grpo.{name}": None for name in ("reward_weights", *REWARD_KEYS.values())}
        elif changed := changed_reward(run, trained):
            raise refusal("grpo.rewards", f"{changed} Restore it, or name the rewards here.")
        return keys

    def with_feedback(self, config: RunConfig, rows: TokenRows, recipe: Recipe, longest: int) -> Recipe:
        """With the fields for its rewards, and any teacher or reward model."""
        rewards = check_rewards(config, [rows])
        frozen = find_frozen(config, self.description, *self._places)[0]
        kept = self._led_by.recipe.frozen_model if self._led_by else None
        if frozen and kept and not kept.is_kept and kept.name == frozen.name:
            frozen = kept  # At the revision that the run had.
        if errors := rewards.errors + (length_problems(config, frozen, longest) if config.distill.teacher else []):
            raise InputError(*errors)
        if frozen:
            fetch_weights(frozen.source)
        return recipe.model_copy(update={"frozen_model": frozen, "reward_fields": rewards.fields})

    @cached_property
    def description(self) -> Path:
        if self.subject.run:
            return self.subject.run.base_model
        config, source, weights = self._config(self.task), self.subject.source, self.subject.weights
        assert source, "a base model is given the tokens of the model that was trained from it"
        adapter = weights.folder if weights.base else None
        try:
            describe_into(folder := description_folder(source, config, self._cache, adapter), source, config, adapter)
        except InputError as error:
            key = "target" if self._lead is self else "against"
            raise InputError(*(replace(each, key=key) for each in error.problems)) from None
        return folder

    def _config(self, task: str, data: str = "?") -> RunConfig:
        spec, led_by = TASKS[task], self._lead._trained
        keys: dict[str, Any] = {"task": task, "model.name": str(self.subject.whole), "data.train": data}
        if led_by:
            # The seed is that which masked the run's validation rows.
            keys |= {"seed": led_by.config.split_seed, "train.batch_size": led_by.config.train.batch_size}
            keys |= {f"data.{key}": getattr(led_by.config.data, key) for key in ("max_length", "max_image_pixels")}
            keys |= {"preference.beta": led_by.config.preference.beta} if spec.has_beta else {}
        keys |= self._feedback() if task == self.task else {}
        if self.subject.run and self._trained:
            keys["model.chat_template"] = self._trained.recipe.chat_template if spec.uses_chat_template else None
            # Its user has trusted this code before.
            keys["model.trust_remote_code"] = self._trained.config.model.trust_remote_code
        if self._trained and self._trained.config.compute.kernels == "none":
            keys["compute.kernels"] = "none"
        # A general file is read as another task, for which these would be refused.
        idle = ("model.chat",) * (not spec.uses_chat_template) + ("preference.",) * (not spec.has_beta)
        idle += ("grpo.", "distill.")
        passed_over = ("task=", "model.quantize=", "model.base=", *(idle if task != self.task else ()))
        loaded = load_config(keys, [each for each in self._asked.overrides if not each.startswith(passed_over)])
        if not loaded.problems and loaded.config.sampling and (limit := self._asked.max_new_tokens):
            loaded = load_config(loaded.config.model_dump(), [f"{spec.section}.max_new_tokens={limit}"])
        if loaded.problems:
            raise InputError(*loaded.problems)
        return loaded.config

    def read_all(self) -> list[Tokenized]:
        """A column mapping that was asked for must suit some file, and the others are read without it."""
        files = [self._read(data, must_map=len(self._asked.data) == 1) for data in self._asked.data]
        mapping = self._asked.settings.data.columns.model_dump(exclude_none=True)
        if files and mapping and not any(each.source and each.source.columns == mapping for each in files):
            self._read(self._asked.data[0], must_map=True)
        return files or [self._validation_rows()]

    def _read(self, data: str, must_map: bool) -> Tokenized:
        """As the first task that the rows suit, and with the first column mapping whose columns they have."""
        config = self._config(self.task, data)
        search = find_data(config.data.model_copy(update={"eval": config.data.train}), ["eval"], *self._places, False)
        if search.errors:
            raise InputError(*(replace(each, key="data") for each in search.errors))
        (source,) = search.files["eval"]
        is_fixed = self._asked.overridden("task") or TASKS[self.task].head != "causal_lm"
        asked = [source.columns] if source.columns else []
        mappings = asked if asked and must_map else [*asked, *self._run_columns(), {}]
        faults: list[DataError] = []
        for task in dict.fromkeys([self.task, *(() if is_fixed else _GENERAL_TASKS)]):
            for columns in mappings:
                try:
                    layout = layout_of(mapped := replace(source, columns=columns), self._config(task).variant, config)
                except DataError as error:
                    faults.append(error)
                    continue
                if layout.question:
                    raise refusal("data", str(layout.question), *layout.question.fix)
                read = self._tokenized(self._config(task, data), mapped)
                return replace(read, passed_over=[each.message for each in search.warnings])
        fault = faults[0 if asked else len(mappings) - 1]
        raise refusal("data", str(fault), *fault.fix)

    @property
    def _places(self) -> tuple[Path, Path]:
        return self._root, self._cache

    def _run_columns(self) -> list[dict[str, str]]:
        if self._trained is None:
            return []
        data = self._trained.config.data
        own = [item.columns for items in reversed(data.by_split.values()) for item in items if item.columns]
        return list(filter(None, [data.columns.model_dump(exclude_none=True), *own]))

    def read_as(self, led: Tokenized) -> Tokenized:
        """The same file, with this model's tokenizer and template."""
        encoder = self._encoder(config := self._config(led.config.task))
        # A checkpoint's tokenizer may name another EOS than its base's, and still give the same tokens.
        is_alike = (
            config.task_spec.head == "causal_lm"
            and not led.rows.image_counts.any()
            and (
                same_vocabulary(encoder, led.encoder)
                and _limit_and_template(encoder) == _limit_and_template(led.encoder)
            )
        )
        if config.distill.teacher and not same_vocabulary(encoder, led.encoder):
            message = f"{self.subject.candidate.name} has another vocabulary than the teacher."
            raise refusal("against", f"{message} Set task to sft to compare generated answers.", "task=sft")
        if is_alike or encoder.fingerprint == led.encoder.fingerprint:
            return replace(led, reader=self, config=config, encoder=encoder)
        if led.source is None:
            message = "has another tokenizer, template or length limit than the run's validation rows."
            raise refusal("against", f"{self.subject.candidate.name} {message} Give a file of rows as data.")
        return self._tokenized(config, led.source)

    def _encoder(self, config: RunConfig) -> Encoder:
        """An export's EOS is the token that ends a reply. Plain text ends as for its checkpoint, and for its base."""
        model, subject = read_description(self.description), self.subject
        if config.task_spec.rows == "text" and subject.recorded and subject.base and not subject.run:
            eos = (read_settings(subject.base.whole / "tokenizer_config.json") or {}).get("eos_token")
            if isinstance(eos := eos.get("content") if isinstance(eos, dict) else eos, str):
                model = model.model_copy(update={"special_tokens": model.special_tokens | {"eos_token": eos}})
        return make_encoder(config, self.description, model)

    def _tokenized(self, config: RunConfig, source: Found) -> Tokenized:
        encoder = self._encoder(config)
        tokeniser = Tokeniser(encoder, config.data.skip_bad_rows, self._cache, None, config.data.encoding)
        with blamed_on("data"):
            rows, files = tokeniser.whole([source])
        file = files[0] if len(files) == 1 else DataFile(path=source.item.path, sha256="")
        return Tokenized(self, config, encoder, rows, file, source)

    def _validation_rows(self) -> Tokenized:
        run, trained = self.subject.run, self._trained
        assert run and trained, "only a run may be given no data"
        if not trained.data.eval_rows:
            raise refusal("data", "is missing, and the run has no validation rows. Give a file of rows.")
        if problems := damaged_tokens(run, splits=["eval"]):
            raise InputError(*(Problem(each.key, "is damaged. Give a file of rows as data.") for each in problems))
        encoder = self._encoder(config := self._config(self.task))
        return Tokenized(self, config, encoder, TokenRows.open(run.data("eval")), DataFile(path="", sha256=""))

    @cached_property
    def labels(self) -> list[str]:
        """The outputs of a model that labels."""
        if TASKS[self.task].head not in ("classifier", "tagger"):
            return []
        recorded = self.subject.recorded
        if recorded is None:
            return read_description(self.description).head_labels or labels_of(self.subject.whole)
        return recorded.loading.labels or labels_of(self.subject.whole)

    @cached_property
    def multi_label(self) -> bool:
        recorded = self.subject.recorded
        kind = recorded.loading.problem_type if recorded else settings_in(self.subject.whole).get("problem_type")
        return kind == "multi_label_classification" and bool(TASKS[self.task].multi_label_metrics)

    def outputs(self, config: RunConfig, rows: TokenRows) -> tuple[list[str], Outputs | None]:
        """Which of the model's outputs each of the file's labels is."""
        if not (labels := self.labels):
            return [], None
        written = rows.summary.labels
        form = form_of(written, self.multi_label) if config.task_spec.multi_label_metrics else "whole"
        if not self.multi_label and (odd := [each for each in written if len(labels_in(each, form)) != 1]):
            raise refusal("data", f"a row has the labels {odd[0]:.80}, but the model gives one. Give each row one.")
        known = {label: label for label in labels}
        if self._trained and (trained := self._trained.data.outputs):
            known |= {label: name for label, name in trained.names.items() if name in labels}
        found = sorted({label for each in written for label in labels_in(each, form)})
        names = known if known.keys() >= set(found) else names_in(labels, found)
        if unknown := [label for label in found if label not in names]:
            unknown = [label for label in unknown if label not in known] or unknown
            lack = f"{self.subject.candidate.name} has no output for the label {unknown[0]!r:.80}"
            raise refusal("data", f"{lack}. Its labels are {first_listed(labels, 6)}. Mend or remove those rows.")
        return labels, Outputs(kept=True, note="", multi_label=self.multi_label, label_form=form, names=names)


def same_vocabulary(first: Encoder, second: Encoder) -> bool:
    one, other = (cast(Tokens, each.vocabulary) for each in (first, second))
    return one.fingerprint == other.fingerprint or one.tokenizer.get_vocab() == other.tokenizer.get_vocab()


def _limit_and_template(encoder: Encoder) -> tuple[int, str | None]:
    return encoder.max_length, encoder.chat.template if encoder.chat else None
