"""The third level of verification: a fresh process loads a model, in its turn for a device."""

import time
from collections.abc import Callable
from pathlib import Path

from trainwright.backend.checkpoints.base.location import NoBaseError, find_base
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, Finding, Job, read_recorded
from trainwright.backend.checkpoints.side_files import (
    identity_of,
    kept_behaviour,
    kept_verdict,
    record_behaviour,
    verify_and_record,
    was_touched,
)
from trainwright.backend.checkpoints.verify.caveats import with_caveats
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE
from trainwright.backend.checkpoints.verify.reloading import has_run, joined, judged, not_run
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.checkpoints.verify.verification import folder_caveats, verify_checkpoint
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.jobs import side_process
from trainwright.backend.manager.jobs.line import place_of
from trainwright.backend.manager.jobs.names import RunNames
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.needs import need_to_load


def check_folder(
    root: Path,
    model: Path,
    base: Path | None = None,
    say: Say = silent,
    give_up: Callable[[], bool] = lambda: False,
    cpu: bool = False,
    in_job: bool = False,
    job: Path | None = None,
) -> Verdict:
    """Only the third level, of a model folder that has passed the other two."""
    if not (model / OUTPUTS_FILE).exists():
        lack = "it needs outputs recorded from the live model, which only Trainwright's own folders hold"
        return judged(Finding(obstacle=lack))
    try:
        recorded = read_recorded(model)
        base = base or find_base(recorded.base, model) if (model / ADAPTER_FILE).exists() else None
    except NoBaseError as error:
        return judged(Finding(obstacle=str(error)))
    except InputError as error:
        return judged(Finding(obstacle=str(error).rstrip(".")))
    if recorded.own_code:
        return judged(Finding(obstacle="the model is defined by its own code, which verification never runs"))
    root.mkdir(parents=True, exist_ok=True)
    need = need_to_load("the reload check", model, base, recorded, cpu)
    need.is_allotted, need.job = in_job, job
    finding = side_process.do_when_free(root, Job(model=model, base=base), need, say, give_up)
    return judged(finding or Finding(obstacle="the folder was removed"))


def check_when_free(
    root: Path,
    checkpoint: Path,
    base: Path | None = None,
    say: Say = silent,
    cpu: bool = False,
    in_job: bool = False,
    job: Path | None = None,
) -> Verdict:
    """Blocks until the verdict is recorded, or the checkpoint is gone. Returns that of all three levels.

    An answer that another check gives meanwhile, even while `job` is in line, serves for this one too.
    """
    place = place_of(job) if job else None
    asked_at, identity = place.ticket / 1e9 if place else time.time(), identity_of(checkpoint)
    verdict = None if was_touched(checkpoint) else kept_verdict(checkpoint)
    verdict = verdict or verify_and_record(checkpoint)
    if identity is None or (not verdict.model_ok and any(level.outcome == "failed" for level in verdict.levels[:2])):
        return verdict

    def is_needless() -> bool:
        latest = kept_behaviour(checkpoint)
        answered = latest is not None and has_run(latest) and latest.verified_at > asked_at
        return (answered and not base) or identity_of(checkpoint) != identity

    def tell(status: str) -> None:
        note_asked(checkpoint, asked_at, RunNames(root).in_words(status))
        say(status)

    try:
        behaviour = check_folder(root, checkpoint / MODEL_FOLDER, base, tell, is_needless, cpu, in_job, job)
    except BaseException:
        note_asked(checkpoint, asked_at, "It was stopped before it had an answer.")
        raise
    if base and not behaviour.ok:  # Recorded, it would count as damage, and a resume would pass the checkpoint over.
        raise refusal(
            str(base), "did not give the trained model's outputs. Give the base model that it was trained from."
        )
    # A failure that came from files changing meanwhile is the first level's to name, and ends with their return.
    if behaviour.ok or not was_touched(checkpoint):
        record_behaviour(checkpoint, identity, behaviour)
        kept = kept_behaviour(checkpoint)
        if checkpoint.exists() and kept != behaviour and (has_run(behaviour) or not kept):
            # It could not be recorded, on a disk that is read-only or full.
            return with_caveats(joined(verify_checkpoint(checkpoint), behaviour), folder_caveats(checkpoint))
    return kept_verdict(checkpoint) or verdict


def note_asked(checkpoint: Path, asked_at: float, status: str) -> None:
    if identity := identity_of(checkpoint):
        asked = time.strftime("It was asked for on %Y-%m-%d at %H:%M UTC.", time.gmtime(asked_at))
        record_behaviour(checkpoint, identity, not_run(f"{asked} {status}"))
