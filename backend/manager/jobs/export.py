"""Writing a checkpoint's model to a folder of its own. It appears only once a fresh process has vouched for it."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainwright.backend.checkpoints.archive import checksums
from trainwright.backend.checkpoints.card import CARD_FILE, model_card, with_export
from trainwright.backend.checkpoints.manifest import (
    CHECKSUMS_FILE,
    DOWNLOAD_MANIFEST,
    MODEL_FOLDER,
    Manifest,
    file_entry,
    read_manifest,
)
from trainwright.backend.checkpoints.outputs import Conversion, Finding, Job, Recorded, read_recorded, write_recorded
from trainwright.backend.checkpoints.side_files import verify_and_record
from trainwright.backend.checkpoints.tensors import stored_tensors
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE
from trainwright.backend.checkpoints.verify.reloading import joined, judged
from trainwright.backend.checkpoints.verify.stopping import stop_config_on
from trainwright.backend.checkpoints.verify.verification import verify_folder
from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import refusal
from trainwright.backend.manager.jobs import side_process
from trainwright.backend.manager.jobs.reload_check import NoBaseError, base_of
from trainwright.backend.manager.scheduling.leases import Need, Say
from trainwright.backend.manager.scheduling.needs import need_to_convert
from trainwright.backend.manager.scratch import scratch_folder, tie_to
from trainwright.backend.store.files import building, link_tree, sync, write_record
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import Level
from trainwright.backend.units import number, size


class ExportReport(BaseModel):
    ok: bool
    run_id: str
    step: int
    kind: Literal["adapter", "merged", "model"]
    dtype: Precision
    dir: str | None = None
    """None unless it passed, since nothing is kept otherwise."""
    size_bytes: int = 0
    drift: float | None = None
    """The largest difference from a logit of the model as it was trained, as a share of the largest logit."""
    bound: float | None = None
    base_drift: float | None = None
    """The same for the base model with the adapter off."""
    problems: list[str] = []
    levels: list[Level] = []
    pushed_to: str | None = None
    """Its address on the Hub."""


class _RejectedError(Exception):
    """Leaves the draft behind, with the reasons as its arguments."""


def export(
    root: Path, run: RunFolder, step: int, target: Path, merge: bool, dtype: Precision | None, say: Say, cpu: bool
) -> ExportReport:
    spec, checkpoint = run.spec(), run.checkpoint(step)
    _require_free(target)
    if target.is_mount() or target == Path.cwd():  # The finished draft takes its place.
        raise refusal(str(target), "is a mount point or the current folder. Name a new folder inside it.")
    if target.is_relative_to(run.checkpoints):
        raise refusal(str(target), "lies among the run's checkpoints, which get pruned. Choose a place outside them.")
    merge = merge and spec.recipe.adapter is not None
    report = ExportReport(
        ok=False,
        run_id=run.id,
        step=step,
        kind="merged" if merge else "adapter" if spec.recipe.adapter else "model",
        dtype=dtype or (spec.compute.precision if merge else "fp32"),
    )
    say("Verifying the checkpoint.")
    if not (verdict := verify_and_record(checkpoint)).ok:
        return report.model_copy(update={"problems": verdict.problems, "levels": verdict.levels})
    manifest = read_manifest(checkpoint)
    try:
        with scratch_folder(root) as scratch, building(target) as draft:
            tie_to(scratch, draft)
            # Links of its own, since a running run may prune the checkpoint while the export waits its turn.
            source = scratch / MODEL_FOLDER
            link_tree(checkpoint / MODEL_FOLDER, source)
            recorded = read_recorded(source)
            need = need_to_convert("the export", checkpoint / MODEL_FOLDER, recorded, cpu)
            _Export(root, spec, manifest, recorded, source, draft, report, need, say).build()
            _require_free(target)
    except _RejectedError as error:
        return report.model_copy(update={"problems": list(error.args)})
    return report.model_copy(update={"ok": True, "dir": str(target)})


def _require_free(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise refusal(str(target), "is not empty, and nothing is overwritten. Name a new folder.")


@dataclass(frozen=True)
class _Export:
    root: Path
    spec: RunSpec
    manifest: Manifest
    recorded: Recorded
    source: Path
    draft: Path
    report: ExportReport
    need: Need
    say: Say

    @property
    def merges(self) -> bool:
        return self.report.kind == "merged"

    def build(self) -> None:
        report, converts = self.report, self.merges or self.report.dtype != "fp32"
        try:
            base = base_of(self.recorded) if self.spec.recipe.adapter else None
        except NoBaseError as error:
            raise refusal(report.run_id, f"cannot be exported, since {error}.") from None
        self._require_room()
        self._copy(weights=not converts)
        made = Finding(tied=self.manifest.live.tied)
        if converts:
            made = self._ask(self.source, base, Conversion(to=self.draft, merge=self.merges, dtype=report.dtype))
            if made.obstacle or made.faults:
                raise _RejectedError(*made.faults or [f"The weights could not be written, since {made.obstacle}."])
            changes = {"exported_as": report.dtype, "merged": self.merges}
            write_recorded(self.draft, self.recorded.model_copy(update=changes))
        if self.merges and (stop := self.manifest.live.stop_token_id) is not None:
            stop_config_on(self.draft, stop)

        found = self._ask(self.draft, None if self.merges else base)
        report.drift, report.bound = found.difference, found.bound
        report.base_drift = made.base_difference if self.merges else found.base_difference
        found.merge_difference, found.base_difference = made.merge_difference, report.base_drift
        behaviour = judged(found)
        report.levels = behaviour.levels
        if found.obstacle or not behaviour.ok:
            raise _RejectedError(*behaviour.problems or [f"The export could not be verified, since {found.obstacle}."])

        self.say("Writing the card and the checksums.")
        self._write_card()
        self._seal(made.tied if self.merges else self.manifest.live.tied)
        verdict = joined(verify_folder(self.draft), behaviour)
        report.levels = verdict.levels
        if not verdict.ok:
            raise _RejectedError(*verdict.problems)

    def _require_room(self) -> None:
        stored = sum(entry.size for entry in self.manifest.model_files.values())
        needed = (4 * self.spec.estimate.parameters if self.merges else stored) // (1 + (self.report.dtype != "fp32"))
        if needed > (free := shutil.disk_usage(self.draft).free):
            raise refusal(
                str(self.draft.parent), f"has {size(free)} free, but the export needs {size(needed)}. Make room."
            )

    def _copy(self, weights: bool) -> None:
        """Only what the manifest lists. Never links, or an edit of the export would change the checkpoint."""
        of_adapter = (ADAPTER_CONFIG_FILE, "labels.json") if self.merges else ()
        for name in self.manifest.model_files:
            if name not in of_adapter and (weights or not name.endswith(".safetensors")):
                (self.draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.source / name, self.draft / name)

    def _ask(self, model: Path, base: Path | None, conversion: Conversion | None = None) -> Finding:
        job = Job(model=model, base=base, trust_code=self.spec.config.model.trust_remote_code, conversion=conversion)
        found = side_process.do_when_free(self.root, job, self.need, self.say, lambda: not self.draft.exists())
        return found or Finding(obstacle="its draft was removed")

    def _write_card(self) -> None:
        report, manifest = self.report, self.manifest
        note = (
            f"Stored in {report.dtype}. Loaded in a fresh process, its logits differed from those of the model as it "
            f"was trained by at most {number(report.drift)} of the largest one."
        )
        if self.merges and self.recorded.quantize != "none":
            note += (
                f" The adapter was merged into the {self.recorded.quantize} weights that it was trained on, unpacked."
            )
        card = model_card(self.spec, manifest.progress, manifest.scores, self.recorded.loading, self.merges)
        saved = (self.source / CARD_FILE).read_text(encoding="utf-8")
        (self.draft / CARD_FILE).write_text(with_export(card, saved, note), encoding="utf-8")

    def _seal(self, tied: bool | None) -> None:
        paths = sorted(path for path in self.draft.rglob("*") if path.is_file())
        files = {path.relative_to(self.draft).as_posix(): file_entry(path) for path in paths}
        changes = {"files": files, "live": self.manifest.live.model_copy(update={"tied": tied})}
        if self.merges:  # The fresh process has found these to be all that the architecture needs.
            stored = [stored_tensors(path) for path in paths if path.suffix == ".safetensors"]
            changes["tensors"] = {name: tensor.shape for tensors in stored for name, tensor in tensors.items()}
        (self.draft / CHECKSUMS_FILE).write_text(checksums(files), encoding="utf-8")
        write_record(self.draft / DOWNLOAD_MANIFEST, self.manifest.model_copy(update=changes))
        for path in paths:  # safetensors writes files that only their owner can read.
            shutil.copymode(self.draft / CHECKSUMS_FILE, path)
        for path in (*self.draft.rglob("*"), self.draft):
            sync(path)
        self.report.size_bytes = sum(entry.size for entry in files.values())
