"""Making a sweep's runs out of sight as each passes its check, and queueing them together."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from trainwright.backend.config.documents import flattened
from trainwright.backend.data.holds import Hold
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.manager.comparison import Scored, validation_of
from trainwright.backend.manager.locks import queue_lock
from trainwright.backend.manager.run_info import read_details
from trainwright.backend.manager.scheduling.arrivals import admit, queue_together
from trainwright.backend.manager.scheduling.queue import dispatch
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.manager.sweeps.grid import MOST_RUNS, Values, join_values, read_axes, run_name
from trainwright.backend.manager.sweeps.planning import Candidate, Examiner, Outline, named_model
from trainwright.backend.manager.sweeps.ranking import report_of
from trainwright.backend.preflight.check import Plan
from trainwright.backend.preflight.models import fetch_models
from trainwright.backend.store.drafts import drafting, remove_folder
from trainwright.backend.store.files import link_tree, write_record
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.run_folder.membership import Choice, Member, Membership, members_by_sweep


def start(examiner: Examiner, found: Outline, before_queueing: Callable[[], None] | None = None) -> str:
    """Returns the sweep's id. If the same sweep is under way already, as after a double click, it is that one's."""
    root, made = examiner.root, dict[str, RunFolder]()
    with (
        Hold.on_inputs(root, examiner.cache),
        drafting(root / found.sweep.id) as draft,
        drafting(root / found.sweep.id) as tokens,
    ):

        def shared(rows: TokenRows) -> TokenRows:
            """If the cache is on another disk, the runs still link to one copy."""
            if not (tokens / rows.folder.name).exists():
                link_tree(rows.folder, tokens / rows.folder.name)
            return replace(rows, folder=tokens / rows.folder.name)

        def make(candidate: Candidate, plan: Plan) -> None:
            if plan.config.compute.launcher == "slurm":
                fetch_models(plan.config, plan.source, plan.recipe)
            held_out = shared(plan.data.held_out) if plan.data.held_out else None
            data = replace(plan.data, train=shared(plan.data.train), held_out=held_out)
            made[candidate.name] = RunFolder(draft / create_run(root, replace(plan, data=data), inside=draft).id)

        examiner.examine(found, make)
        if errors := found.checked().errors:
            raise InputError(*errors)
        if before_queueing:
            before_queueing()
        with queue_lock(root):
            admit(root)
            sweeps = members_by_sweep(root)
            if twin := next((each for each, members in sweeps.items() if _is_twin(found, members)), None):
                return twin
            _enrol(found, made, sweeps.get(found.sweep.id, []))
            queue_together(root, draft)
    dispatch(root)
    return found.sweep.id


def _is_twin(found: Outline, members: Sequence[Member]) -> bool:
    """One that somebody has stopped is not."""
    sweep, ours = members[0][1].sweep, [each.fingerprint for each in found.candidates]
    if (sweep.name, sweep.prune, [own.fingerprint for _, own in members]) != (
        found.sweep.name,
        found.sweep.prune,
        ours,
    ):
        return False
    return any(run.state_or_guess().status in ACTIVE and not run.asked_to_stop() for run, _ in members)


def _enrol(found: Outline, made: dict[str, RunFolder], earlier: Sequence[Member]) -> None:
    """Under the queue lock. What the sweep has already is not added again."""
    known = {own.fingerprint for _, own in earlier}
    joining = [each for each in found.candidates if each.fingerprint not in known]
    if not joining:
        raise refusal("values", "would only repeat runs that the sweep has. Give others.")
    repeats = (each for each in found.candidates if each.fingerprint in known)
    found.warnings += (Problem("values", f"{each.words} is left out: the sweep has that run.") for each in repeats)
    for name in made.keys() - {each.name for each in joining}:
        remove_folder(made[name].path)
    before, now = max((own.size for _, own in earlier), default=0), time.time()
    if earlier and not found.sweep.random:  # What it is asked next time, if that is taken from this one.
        every = [*(own.values for _, own in earlier), *(each.values for each in joining)]
        found.sweep.vary = {
            key: join_values([*dict.fromkeys(row[key].text for row in every)]) for key in found.sweep.vary
        }
    for number, each in enumerate(joining, before + 1):
        run = made[each.name]
        membership = Membership(
            sweep=found.sweep,
            run_id=run.id,
            number=number,
            size=before + len(joining),
            values=each.values,
            fingerprint=each.fingerprint or "",
        )
        write_record(run.sweep_file, membership)
        run.update_state(queued_at=now + (number - before) * 1e-6)  # What was queued during the check stays ahead.


def widened(members: Sequence[Member], key: str, values: Sequence[object] | str | None) -> Outline:
    """Runs such as the winner, with each of its seeds, for more values of one key: by default, its edge's."""
    sweep, report = members[-1][1].sweep, report_of(members)
    if key not in sweep.vary:
        raise refusal(key, f"does not vary in this sweep. Name one that does: {', '.join(sweep.vary)}.")
    if not (values := values or next((edge.values for edge in report.edges if edge.key == key), None)):
        raise refusal(key, "has no winner at its edge, and so no values to suggest. Name those to add.")
    ids = report.groups[0].runs if report.groups else [entry.run.id for entry in report.ranking[:1]]
    like = [(run, own) for run, own in members if run.id in ids]
    (axis,) = read_axes({key: values})
    if not isinstance(axis.values, list):
        raise refusal(key, "takes no range here. List the values to add.")
    old = {own.values[key].text: own.values[key] for _, own in members}
    taken = {choice.label for choice in old.values()}
    choices = [  # Two paths can end alike.
        old.get(each.text) or Choice(text=each.text, label=each.label + f" ({at})" * (each.label in taken))
        for at, each in enumerate(axis.values, len(old) + 1)
    ]
    candidates: dict[str, Candidate] = {}
    for run, own in like:
        spec = run.spec()
        config = flattened(spec.config.model_dump(mode="json")) | {"model.revision": named_model(spec).revision}
        if key == "model.name":
            config["model.revision"] = spec.config.model.revision
        for choice in choices:
            changed: Values = own.values | {key: choice}
            name = run_name(sweep.config_name, changed, members[-1][1].size + len(candidates) + 1)
            candidates.setdefault(name, Candidate(changed, config, [f"{key}={choice.text}"], name))
    if len(members) + len(candidates) > MOST_RUNS:
        raise refusal(key, f"would take the sweep past {MOST_RUNS} runs. Start a new one.")
    beside = [Scored(run.spec, validation_of(run)) for run in (read_details(folder) for folder, _ in like)]
    return Outline(sweep, list(candidates.values()), beside=beside)
