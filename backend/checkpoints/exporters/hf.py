"""A Hugging Face model folder: the checkpoint's files, copied, cast to another dtype, or merged into the base model."""

import shutil
from pathlib import Path

from trainwright.backend.checkpoints.card import CARD_FILE, export_card
from trainwright.backend.checkpoints.card_scores import with_scores
from trainwright.backend.checkpoints.exporters import Exporter, RejectedError
from trainwright.backend.checkpoints.manifest import CoarseMerge, Manifest
from trainwright.backend.checkpoints.outputs import BOUNDS, Conversion, Finding, Job, write_recorded
from trainwright.backend.checkpoints.tensors import stored_tensors
from trainwright.backend.checkpoints.verify.caveats import with_caveats
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE
from trainwright.backend.checkpoints.verify.reloading import joined, judged
from trainwright.backend.checkpoints.verify.stopping import stop_config_on
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.checkpoints.verify.verification import folder_caveats, verify_folder
from trainwright.backend.units import number


class HuggingFaceFolder(Exporter):
    def size(self) -> int:
        stored = sum(entry.size for entry in self.manifest.model_files.values())
        return (4 * self.spec.estimate.parameters if self.merge else stored) // (1 + (self.dtype != "fp32"))

    def write(self) -> Manifest:
        converts = self.merge or self.dtype != "fp32"
        self._copy(weights=not converts)
        made = self._convert() if converts else Finding()
        # The model card states the drift, so that is measured before the checksums are taken.
        self.measured = self._load(self.draft, None if self.merge else self.base)
        if self.merge:
            self.measured.merge_difference, self.measured.base_difference = made.merge_difference, made.base_difference
        behaviour = judged(self.measured)
        if self.measured.obstacle or not behaviour.ok:
            unverified = f"The export could not be verified, since {self.measured.obstacle}."
            raise RejectedError(*behaviour.problems or [unverified], levels=behaviour.levels)
        coarse = self._coarse_merge()
        self._write_card(coarse)
        if not self.merge:
            return self.manifest
        # The fresh process has found these to be all that the architecture needs.
        stored = [stored_tensors(path) for path in sorted(self.draft.rglob("*.safetensors"))]
        shapes = {name: tensor.shape for tensors in stored for name, tensor in tensors.items()}
        live = self.manifest.live.model_copy(update={"tied": made.tied})
        return self.manifest.model_copy(update={"tensors": shapes, "live": live, "coarse_merge": coarse})

    def verify(self) -> Verdict:
        return with_caveats(joined(verify_folder(self.draft), judged(self.measured)), folder_caveats(self.draft))

    def _copy(self, weights: bool) -> None:
        """Only what the manifest lists. Never links, or an edit of the export would change the checkpoint."""
        of_adapter = (ADAPTER_CONFIG_FILE, "labels.json") if self.merge else ()
        for name in self.manifest.model_files:
            if name not in of_adapter and (weights or not name.endswith(".safetensors")):
                (self.draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.source / name, self.draft / name)

    def _convert(self) -> Finding:
        made = self._load(self.source, self.base, Conversion(to=self.draft, merge=self.merge, dtype=self.dtype))
        if made.obstacle or made.faults:
            raise RejectedError(*made.faults or [f"The weights could not be written, since {made.obstacle}."])
        write_recorded(self.draft, self.recorded.model_copy(update={"exported_as": self.dtype, "merged": self.merge}))
        if self.merge and (stop := self.manifest.live.stop_token_id) is not None:
            stop_config_on(self.draft, stop)
        return made

    def _load(self, model: Path, base: Path | None, conversion: Conversion | None = None) -> Finding:
        trusted = self.spec.config.model.trust_remote_code
        return self.run_job(Job(model=model, base=base, trust_code=trusted, conversion=conversion))

    def _coarse_merge(self) -> CoarseMerge | None:
        drift, base_drift = self.measured.difference, self.measured.base_difference
        if not self.merge or drift is None or base_drift is None:
            return None
        # In fp32 nothing was rounded away, and all of the drift is the training arithmetic's own.
        most = max(base_drift, BOUNDS["fp32"]) if self.dtype == "fp32" else base_drift / 2
        found = CoarseMerge(dtype=self.dtype, drift=drift, base_drift=base_drift, trained_in=self.recorded.precision)
        return found if drift > most else None

    def _write_card(self, coarse: CoarseMerge | None) -> None:
        note = (
            f"Stored in {self.dtype}. Loaded in a fresh process, its logits differed from those of the model as it "
            f"was trained by at most {number(self.measured.difference)} of the largest one."
        )
        if self.merge and (quantize := self.recorded.quantize) != "none":
            note += f" The adapter was merged into the {quantize} weights that it was trained on, dequantized."
        if coarse:
            note += f"\n\n**Warning.** {coarse.words}"
        card = export_card(self.source, self.spec, self.manifest, self.merge, note)
        (self.draft / CARD_FILE).write_text(with_scores(card, self.evaluations), encoding="utf-8")


EXPORTER = HuggingFaceFolder
