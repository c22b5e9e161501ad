"""Sweeps written straight from the records, with any validation curves and nothing trained."""

from support.written import trained_on, write_run
from trainwright.backend.config.documents import parse_value
from trainwright.backend.manager.sweeps.grid import run_name
from trainwright.backend.store.files import write_record
from trainwright.backend.store.run_folder.membership import Choice, Membership, Sweep

EVERY, START = 10, 3.0


def write_sweep(root, keys, curves, *, name="tuning", prune=False, config=None, changes=None):
    """Returns the sweep's id and its runs, each of 50 steps with a checkpoint at every evaluation.

    `curves` maps each run's values, a tuple of texts, to its validation losses at steps 10, 20 and so on.
    `changes` gives some of them further arguments of `write_run`, and under `rows` of `trained_on`.
    """
    sweep_id, runs = f"260101-0000-{0xA00000 + len(list(root.glob('2*'))):06x}", []
    vary = {key: ",".join(dict.fromkeys(texts[at] for texts in curves)) for at, key in enumerate(keys)}
    options = {"random": None, "random_seed": None, "prune": prune}
    sweep = Sweep(
        id=sweep_id, name=name, created_at=1e9 + int(sweep_id[-6:], 16), config_name=None, vary=vary, **options
    )
    for number, (texts, losses) in enumerate(curves.items(), 1):
        values = {key: Choice(text=text, label=text) for key, text in zip(keys, texts, strict=True)}
        settings = {key: parse_value(key, choice.text) for key, choice in values.items()}
        more, steps = dict((changes or {}).get(texts, {})), EVERY * len(losses)
        rows, scores = more.pop("rows", {}), [START, *losses]
        arguments = {
            "total": 50,
            "config": {"data.split_seed": 0} | (config or {}) | settings,
            "saves": range(EVERY, steps + 1, EVERY),
            "evaluation": lambda step, scores=scores: {"scores": {"loss": scores[step // EVERY]}},
        }
        run = trained_on(write_run(root, run_name(None, values, number), steps, **arguments | more), **rows)
        own = Membership(sweep=sweep, run_id=run.id, number=number, size=len(curves), values=values, fingerprint=run.id)
        write_record(run.sweep_file, own, durable=False)
        runs.append(run)
    return sweep_id, runs
