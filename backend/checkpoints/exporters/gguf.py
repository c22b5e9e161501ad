"""GGUF files for llama.cpp and Ollama, written by llama.cpp's own programs and then proved in its server."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trainwright.backend.checkpoints.base.location import base_at_hand
from trainwright.backend.checkpoints.card import CARD_FILE
from trainwright.backend.checkpoints.card_scores import with_scores
from trainwright.backend.checkpoints.exporters import Asked, Exporter, RejectedError
from trainwright.backend.checkpoints.gguf import programs
from trainwright.backend.checkpoints.gguf.card import gguf_card
from trainwright.backend.checkpoints.gguf.divergence import POSITIONS, sample_of
from trainwright.backend.checkpoints.gguf.programs import LlamaCppError
from trainwright.backend.checkpoints.gguf.proof import Outcome, Proof
from trainwright.backend.checkpoints.gguf.report import BITS, UNQUANTIZED, GgufFile, GgufReport, Quantization
from trainwright.backend.checkpoints.gguf.server import serving
from trainwright.backend.checkpoints.gguf.staging import pinned_variables, stage
from trainwright.backend.checkpoints.gguf.tokens import TrainedTokens
from trainwright.backend.checkpoints.gguf.toolchain import SUBJECT, VARIABLE, LlamaCpp, require_llama_cpp
from trainwright.backend.checkpoints.manifest import Manifest
from trainwright.backend.checkpoints.ollama import OllamaChat, modelfile
from trainwright.backend.checkpoints.outputs import Conversion, Job, LogProbsRequest, Probe, read_recorded
from trainwright.backend.checkpoints.verify.caveats import has_towers
from trainwright.backend.checkpoints.verify.model_files import CONFIG_FILE, read_settings
from trainwright.backend.checkpoints.verify.reloading import judged
from trainwright.backend.checkpoints.verify.stopping import stop_config_on
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.checkpoints.verify.verification import verify_folder
from trainwright.backend.errors import refusal

_NEWER = f"Export it as hf, or set {VARIABLE} to a newer llama.cpp."
_NO_BASE = "The base model could not be loaded, so the files were compared with the trained model only."
_NO_THINKING = "Thinking is off, as in training, and a request to llama-server cannot turn it on."


@dataclass
class GgufFiles(Exporter):
    tools: LlamaCpp = field(default_factory=require_llama_cpp)
    outcome: Outcome = field(default_factory=Outcome)
    """Of the files that are kept, and of the one that they were made from."""

    @classmethod
    def settle(cls, asked: Asked) -> None:
        if (task := asked.spec.config.task_spec).head != "causal_lm":
            message = f"gguf takes only causal language models, and this run's task is {task.name}. Export it as hf."
            raise refusal("format", message)
        if asked.dtype:
            raise refusal("dtype", "does not apply to gguf. Leave it out, and name f16, bf16 or q8_0 as `quantize`.")
        tools = require_llama_cpp()
        try:
            known = programs.architectures(tools, asked.cache)
        except LlamaCppError as error:
            raise refusal(SUBJECT, f"cannot be used. {error} See what `trainwright doctor` says of it.") from None
        if (names := _classes(asked.model, asked.base)) and not set(names) & set(known):
            raise refusal("format", f"llama.cpp {tools.version()} lacks the architecture {names[0]}. {_NEWER}")
        asked.merge, asked.quantize = asked.spec.recipe.adapter is not None, asked.quantize or ["f16"]

    def size(self) -> int:
        """At its largest. What passes is deleted before the first file is quantized."""
        weights = self.spec.estimate.parameters
        quantized = weights * sum(BITS[kind] for kind in self.quantize if kind not in UNQUANTIZED) / 8
        log_probs = 2 * 4 * POSITIONS * self.manifest.live.embedding_rows
        passing = weights * (4 if self.merge else 2)  # The merged weights, or a copy with other metadata.
        return 2 * weights * len(self._unquantized) + int(max(passing, quantized + log_probs))

    def write(self) -> Manifest:
        if self.recorded.probe is None:
            raise RejectedError(f"The export could not be verified, since {self.recorded.obstacle}.")
        is_chat, work = self.spec.config.task_spec.uses_chat_template, self.draft / ".work"
        tokens = TrainedTokens.of(self.source, is_chat, self.manifest.live.stop_token_id)
        self.gguf = report = GgufReport(llama_cpp=self.tools.version(), is_chat=tokens.dialect is not None)
        report.warnings += [_NO_THINKING] * ("enable_thinking" in pinned_variables(tokens))
        (work / "model").mkdir(parents=True)
        try:
            self._convert(tokens, work / "model", report)
            proof = self._proof(tokens, self.recorded.probe, work, report)
            for kind in dict.fromkeys([*self._unquantized, *self.quantize]):
                self._prove(proof, kind, report)
        except LlamaCppError as error:
            raise RejectedError(f"{error} {_NEWER}") from None
        if not report.kept:
            raise self._rejection(report)
        del proof  # It maps files of that folder, which NFS would then not let go.
        shutil.rmtree(work)
        self._write_modelfiles(tokens, report)
        if not report.files[0].file:
            self._path(report.files[0].quantize).unlink()
        report.warnings = list(dict.fromkeys(report.warnings))
        card = gguf_card(self.source, self.spec, self.manifest, report)
        (self.draft / CARD_FILE).write_text(with_scores(card, self.evaluations), encoding="utf-8")
        return self.manifest.model_copy(update={"tensors": {}, "gguf": report})

    def verify(self) -> Verdict:
        assert self.gguf
        files = verify_folder(self.draft)
        levels = [files.levels[0], self.outcome.prompts.level(), self.outcome.outputs.level()]
        return files.model_copy(update={"levels": levels, "warnings": self.gguf.warnings})

    @property
    def _unquantized(self) -> list[Quantization]:
        """The first is what the others are quantized from."""
        return [kind for kind in self.quantize if kind in UNQUANTIZED] or ["f16"]

    @property
    def _name(self) -> str:
        return "-".join(re.findall(r"[A-Za-z0-9]+(?:\.[0-9]+)*", self.spec.name))[:60].strip("-.") or "model"

    def _path(self, kind: Quantization) -> Path:
        return self.draft / f"{self._name}-{kind.upper()}.gguf"

    @property
    def _used_tools(self) -> bool:
        return "tools" in self.spec.data.columns

    @property
    def _job(self) -> Job:
        return Job(model=self.source, base=self.base, trust_code=self.spec.config.model.trust_remote_code)

    def _convert(self, tokens: TrainedTokens, model: Path, report: GgufReport) -> None:
        if self.merge:  # In fp32, since rounding to 16 bits is left to the converter.
            merging = Conversion(to=model, merge=True, dtype="fp32")
            made = self.run_job(self._job.model_copy(update={"conversion": merging}))
            if made.obstacle or made.faults:
                raise RejectedError(*made.faults or [f"The adapter could not be merged, since {made.obstacle}."])
        stage(self.source, model, tokens, self._job.trust_code)
        if tokens.stop is not None:
            stop_config_on(model, tokens.stop)
        for kind in self._unquantized:
            self.say(f"Converting to {kind} with llama.cpp.")
            programs.convert(self.tools, model, self._path(kind), kind, self._name)
        if has_towers(read_settings(model / CONFIG_FILE) or {}):
            self._convert_towers(model, report)
        shutil.rmtree(model)
        if tokens.is_sentencepiece and self._spaces_otherwise(tokens):
            for kind in self._unquantized:
                programs.set_space_prefix(self.tools, self._path(kind), kind, tokens.has_space_prefix)

    def _spaces_otherwise(self, tokens: TrainedTokens) -> bool:
        with serving(self.tools, self._path(self._unquantized[0]), self.threads) as server:
            return server.tokenize(tokens.space_probe, as_prompt=False) != tokens.encode(tokens.space_probe)

    def _convert_towers(self, model: Path, report: GgufReport) -> None:
        self.say("Converting the vision tower with llama.cpp.")
        path = self.draft / f"mmproj-{self._name}-F16.gguf"
        try:
            programs.convert(self.tools, model, path, "f16", self._name, projector=True)
            with serving(self.tools, self._path(self._unquantized[0]), self.threads, path):
                report.projector = path.name
        except LlamaCppError as error:
            if self.recorded.loading.trained_on_images:
                raise LlamaCppError(f"The run trained on images, which this file could not take. {error}") from None
            path.unlink(missing_ok=True)
            report.warnings.append("It takes only text, since llama.cpp could not convert or load its vision tower.")
        else:
            report.warnings.append(f"Only text was compared. {path.name} loads, but no image went through it.")

    def _proof(self, tokens: TrainedTokens, probe: Probe, work: Path, report: GgufReport) -> Proof:
        sample, files = sample_of(self.run, probe), (work / "trained.npy", work / "base.npy")
        base = None if self.base else base_at_hand(self.manifest.live.base, self.run.path)
        asked = LogProbsRequest(passages=sample.passages, base=base, trained_file=files[0], base_file=files[1])
        loaded = self.run_job(self._job.model_copy(update={"log_probs": asked}))
        if (problems := judged(loaded).problems) or loaded.obstacle:
            raise RejectedError(*problems or [f"The export could not be verified, since {loaded.obstacle}."])
        report.warnings += [_NO_BASE] * bool(base and not asked.base_file.exists())
        proof = Proof(
            self.tools,
            self.threads,
            tokens,
            sample,
            trained=np.load(asked.trained_file, mmap_mode="r"),
            base=np.load(asked.base_file, mmap_mode="r") if asked.base_file.exists() else None,
            is_adapter=self.merge,
            is_in_fp32=self.recorded.precision == "fp32" and self.recorded.quantize == "none",
            used_tools=self._used_tools,
        )
        report.positions, report.measured_on, report.base_from_trained = len(proof.trained), sample.words, proof.moved
        return proof

    def _prove(self, proof: Proof, kind: Quantization, report: GgufReport) -> None:
        """A file that fails is discarded. If it is the first, which shows the conversion alone, so is the export."""
        path, is_first = self._path(kind), not report.files
        if kind not in UNQUANTIZED:
            self.say(f"Quantizing to {kind}.")
            programs.quantize(self.tools, self._path(self._unquantized[0]), path, kind, self.threads)
        self.say(f"Running the {kind} file in llama-server.")
        report.files.append(file := GgufFile(quantize=kind, size_bytes=path.stat().st_size))
        found = proof.run(path, file)
        if is_first:
            self.outcome = found
            if file.problems:
                raise self._rejection(report)
        elif file.problems:
            path.unlink()
            report.warnings.append(f"{kind} was discarded. {' '.join(file.problems)}")
        else:
            self.outcome.outputs.seen += found.outputs.seen
        if kind in self.quantize and not file.problems:
            file.file = path.name
            report.warnings += found.warnings

    def _rejection(self, report: GgufReport) -> RejectedError:
        first, *others = report.files
        for problem in (problem for file in others for problem in file.problems):
            self.outcome.outputs.fault(problem)
        report.projector, report.warnings = None, []
        levels = [self.outcome.prompts.level(), self.outcome.outputs.level()]
        return RejectedError(*first.problems or [each.words for each in self.outcome.outputs.faults], levels=levels)

    def _write_modelfiles(self, tokens: TrainedTokens, report: GgufReport) -> None:
        bos = tokens.spelt(tokens.bos) if tokens.bos is not None and self.outcome.adds_bos else None
        chat = OllamaChat(tokens.render, bos) if tokens.dialect else None
        stops = [tokens.decode([each]) for each in (tokens.stop, *tokens.other_stops) if each is not None]
        settings = chat, stops, self.spec.longest_sequence if self.spec.recipe.max_length else None, tokens.sampling
        architecture = programs.architecture_of(self._path(self._unquantized[0]))
        for file in report.kept:
            made = modelfile(str(file.file), report.projector, *settings, architecture)
            file.modelfile = "Modelfile" if file is report.kept[0] else f"Modelfile.{file.quantize}"
            (self.draft / file.modelfile).write_text(made.text, encoding="utf-8")
            report.warnings += [each for each in made.warnings if self._used_tools or each not in made.of_tools]
            report.ollama_warnings = made.warnings


def _classes(model: Path, base: Path | None) -> list[str]:
    """Those by which the converter may know it: its own, and that of its language model."""
    config = read_settings((base or model) / CONFIG_FILE) or {}
    merged_as = read_recorded(model).loading.base_class if base else None
    own = [merged_as] if merged_as else config.get("architectures") or []
    return [*own, *((config.get("text_config") or {}).get("architectures") or [])]


EXPORTER = GgufFiles
