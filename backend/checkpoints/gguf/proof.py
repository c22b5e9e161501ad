"""The proof that a GGUF file is the trained model, made in llama.cpp itself."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from trainwright.backend.checkpoints.gguf.divergence import LogProbs, Sample, answers_of, exact_divergence
from trainwright.backend.checkpoints.gguf.programs import LlamaCppError
from trainwright.backend.checkpoints.gguf.prompts import USE_HF, check_prompts, check_rows, check_stops
from trainwright.backend.checkpoints.gguf.report import UNQUANTIZED, Divergence, GgufFile
from trainwright.backend.checkpoints.gguf.server import serving
from trainwright.backend.checkpoints.gguf.tokens import TrainedTokens
from trainwright.backend.checkpoints.gguf.toolchain import LlamaCpp
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.units import number, percent

_CONVERTED_BOUND, _CONVERTED_BOUND_IN_FP32, _QUANTIZED_BOUND = 0.1, 0.01, 1.0
"""The most KL divergence from the trained model, in nats a token. A run in 16 bits or fewer rounds by itself."""
_UNMOVED = 1e-6
"""A model this near its base cannot be told from it."""
_LARGER, _LONGER = "Choose a larger quantization.", "Train for longer, or at a higher learning rate."


@dataclass
class Outcome:
    prompts: Findings = field(default_factory=lambda: Findings(2, "Prompts"))
    outputs: Findings = field(default_factory=lambda: Findings(3, "Outputs"))
    warnings: list[str] = field(default_factory=list)
    adds_bos: bool = False
    """Whether an engine puts a BOS before each prompt by itself."""


@dataclass(frozen=True)
class Proof:
    tools: LlamaCpp
    threads: int
    tokens: TrainedTokens
    sample: Sample
    trained: LogProbs
    base: LogProbs | None
    is_adapter: bool
    is_in_fp32: bool
    used_tools: bool

    @cached_property
    def moved(self) -> Divergence | None:
        """How far the base is from the trained model."""
        return None if self.base is None else exact_divergence(self.trained, self.base)

    def run(self, path: Path, file: GgufFile) -> Outcome:
        """Fills in the file's figures and problems."""
        found = Outcome()
        try:
            with serving(self.tools, path, self.threads) as server:
                found.adds_bos = server.tokenize("", as_prompt=True)[:1] == [self.tokens.bos]
                found.warnings += check_prompts(server, self.tokens, self.used_tools, found.prompts)
                found.warnings += check_rows(server, self.tokens, self.sample.rows, found.prompts)
                found.warnings += check_stops(server, self.tokens, found.prompts)
                answers = answers_of(server, self.sample.passages)
            file.from_trained = answers.divergence_from(self.trained)
            file.from_base = None if self.base is None else answers.divergence_from(self.base)
        except LlamaCppError as error:
            found.outputs.fault(f"{error} {USE_HF}")
            found.prompts.stopped = None if found.prompts.seen else "llama.cpp could not run the file."
        else:
            self._judge(file, file.from_trained, found)
        file.problems = [fault.words for fault in found.prompts.faults + found.outputs.faults]
        return found

    def _judge(self, file: GgufFile, damage: Divergence, found: Outcome) -> None:
        name, outputs, is_quantized = file.quantize, found.outputs, file.quantize not in UNQUANTIZED
        converted = _CONVERTED_BOUND_IN_FP32 if self.is_in_fp32 else _CONVERTED_BOUND
        bound = _QUANTIZED_BOUND if is_quantized else converted
        far = f"its KL divergence from the trained model is {number(damage.kl)} nats a token"
        moved = self.moved.kl if self.moved and self.moved.kl > _UNMOVED else None
        from_base = file.from_base.kl if file.from_base and moved else math.inf
        # A file that is far from both is broken, whichever it is nearer to.
        if moved and from_base < min(damage.kl, bound):
            figures = f"{far}, and from the base {number(from_base)}"
            nearer = f"{name} lies nearer the base than the trained model: {figures}."
            if is_quantized:  # The file that it was made from has passed.
                outputs.fault(f"{nearer} Quantizing has undone the training. {_LARGER}")
            elif from_base > moved / 2:
                outputs.fault(f"{nearer} Training moved the model no more than 16-bit rounding does. {_LONGER}")
            else:
                outputs.fault(f"{'A lost adapter' if self.is_adapter else 'Lost training'}: {nearer} {USE_HF}")
        elif damage.kl > bound:
            advice = _LARGER if is_quantized else f"Nothing was quantized, so llama.cpp computes it otherwise. {USE_HF}"
            outputs.fault(f"{name} is not the model that was trained: {far}, where {bound:g} is allowed. {advice}")
        else:
            outputs.seen.append(
                f"{name} has a KL divergence of {number(damage.kl)} nats a token from the trained model, and the same "
                f"top token at {percent(damage.top_token)} of positions"
            )
            if moved and damage.kl > moved / 2:
                found.warnings.append(
                    f"{name} moves the outputs about as much as training did, or more: {far}, and the base's is "
                    f"{number(moved)}. {_LARGER if is_quantized else _LONGER}"
                )
        if moved is None:
            cause = "training has hardly changed the model" if self.moved else "no base model is at hand"
            outputs.unseen.append(f"whether it lies nearer the trained model than the base, since {cause}")
