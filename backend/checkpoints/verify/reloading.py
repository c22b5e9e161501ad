"""The third level in words: what a fresh process found when it loaded a folder."""

import time

from trainwright.backend.checkpoints.outputs import Finding
from trainwright.backend.checkpoints.verify.verdict import RELOAD_CHECK, Findings, Verdict
from trainwright.backend.units import number

NOT_ASKED = "`verify --behaviour` loads the model in a fresh process, and compares its outputs with the trained one's."
NOT_WHOLE = "It waits for the first two levels to pass."


def not_run(why: str) -> Verdict:
    return _verdict(Findings(3, "Behaviour", stopped=why))


def judged(finding: Finding) -> Verdict:
    if finding.obstacle:
        gap = f"{RELOAD_CHECK}, since {finding.obstacle}"
        return _verdict(
            Findings(3, "Behaviour", unseen=[gap], stopped=f"It could not be run, since {finding.obstacle}.")
        )
    found = Findings(3, "Behaviour")
    for fault in finding.faults:
        found.fault(fault)
    if finding.difference is not None and finding.bound is not None:
        figures = f"{number(finding.difference)} of the largest logit, where {number(finding.bound)} is allowed"
        if finding.difference <= finding.bound:
            found.seen.append(f"stock libraries in a fresh process gave the trained model's outputs within {figures}")
        else:
            found.fault(
                f"Loaded in a fresh process, this is not the model that was trained: its outputs differ by {figures}. "
                "Use another checkpoint, or a wider type for an export; for an adapter, see that its base is the same."
            )
    if finding.loaded_as and not found.faults:
        found.seen.append(f"it was loaded as {finding.loaded_as}, the class that its base names")
    if finding.saw_image and not found.faults:
        found.seen.append("the inputs included an image, through the folder's own processor")
    if finding.base_difference is not None:
        found.seen.append(f"with the adapter off they differ by {number(finding.base_difference)}")
        if not found.faults and finding.base_difference <= 2 * (finding.difference or 0):
            found.unseen.append("the adapter's own part, since rounding moves these outputs about as much as it does")
    if finding.merge_difference is not None:
        found.seen.append(f"in fp32 the merge equalled its base plus adapter within {number(finding.merge_difference)}")
    return _verdict(found)


def joined(files: Verdict, behaviour: Verdict | None) -> Verdict:
    """All three levels. An earlier result of the third says nothing of files that have since gone bad."""
    third = not_run(NOT_WHOLE) if not files.model_ok else behaviour or not_run(NOT_ASKED)
    return Verdict(
        ok=files.ok and third.ok,
        problems=files.problems + third.problems,
        state_problems=files.state_problems,
        checked=files.checked + third.checked,
        unchecked=files.unchecked + third.unchecked,
        verified_at=max(files.verified_at, third.verified_at) if has_run(third) else files.verified_at,
        levels=files.levels + third.levels,
        mended=files.mended,
        changes=files.changes,
        warnings=files.warnings,
    )


def has_run(behaviour: Verdict) -> bool:
    return behaviour.levels[0].outcome != "not run"


def _verdict(found: Findings) -> Verdict:
    level, now = found.level(), time.time()
    if not found.stopped:
        level.summary += time.strftime(" Run on %Y-%m-%d at %H:%M UTC.", time.gmtime(now))
    problems = [fault.words for fault in found.faults]
    return Verdict(
        ok=not problems, problems=problems, checked=found.seen, unchecked=found.unseen, verified_at=now, levels=[level]
    )
