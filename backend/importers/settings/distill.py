"""Distillation: TRL's `DistillationConfig` and `GKDConfig`, and Axolotl's KD plugin."""

from trainwright.backend.importers.draft import Draft, Entry
from trainwright.backend.importers.leftovers import Changes, note_changes
from trainwright.backend.importers.settings import model, sampling

_SAMPLING_CHANGES: Changes = (
    ("top_p", (1,), "samples are drawn from the whole distribution"),
    ("top_k", (0, -1), "samples are drawn from the whole distribution"),
    ("num_generations", (1,), "each prompt gets one sample"),
)
_TEACHER_CHANGES: Changes = (
    ("teacher_model_revision", ("main",), "a hub teacher is its main branch. Download that revision, and name it"),
)
_AXOLOTL_CHANGES: Changes = (
    ("kd_ce_alpha", (0,), "no cross-entropy term is added to the KL divergence"),
    ("kd_alpha", (1,), "the KL divergence is the whole loss, with a weight of 1"),
    ("kd_normalize_topk|kd_online_topk", (), "the KL divergence is over the whole vocabulary"),
    ("kd_temperature_min", (), "the temperature stays the same throughout"),
)


def carry_distillation(root: Entry, usual_length: int | None, draft: Draft) -> None:
    _teacher(root, draft)
    _direction(root["beta"], 1, draft)
    draft.default("distill.on_policy", True)
    draft.set("distill.temperature", root["temperature"].number(), root["temperature"])
    sampling.carry_sample_length("distill.max_new_tokens", root["max_completion_length"], usual_length, draft)
    sampling.carry_sampling(root, draft)
    note_changes(root, draft, _SAMPLING_CHANGES)


def carry_gkd(root: Entry, draft: Draft) -> None:
    _teacher(root, draft)
    _direction(root["beta"], 0.5, draft)
    share = _share(root["lmbda"], 0.5)
    draft.set("distill.on_policy", share >= 0.5, root["lmbda"])
    if 0 < share < 1:
        chosen = "the student's samples" if draft.samples else "the data's replies"
        message = f"lmbda {share} mixes the student's samples with the data's replies. A run here uses one kind"
        draft.note("distill.on_policy", f"{message}, so the nearest was taken: {chosen}.")
    why = "has no counterpart: the teacher writes no replies. Put its replies in the data, and clear distill.on_policy."
    draft.lose_unless(share == 1 or not root["seq_kd"].switch(), root["seq_kd"], why)
    temperature, length = root["temperature"], root.first("max_new_tokens", "max_completion_length")
    if not draft.samples:
        # GKD's temperature is that of sampling alone, so it must not reach our loss.
        for entry in (temperature, length):
            entry.drop("applies only to samples, and none are drawn.")
        return
    draft.set("distill.temperature", temperature.number(), temperature, default=0.9)
    if draft.get("distill.temperature") != 1:
        draft.note("distill.temperature", "GKD applies it only to sampling. Here it also divides both models' logits.")
    sampling.carry_sample_length("distill.max_new_tokens", length, 128, draft)
    sampling.carry_sampling(root, draft)
    note_changes(root, draft, _SAMPLING_CHANGES)


def carry_axolotl(root: Entry, draft: Draft) -> None:
    _direction(root["kd_beta"], 0, draft)
    temperature = root["kd_temperature"]
    draft.set("distill.temperature", temperature.number(), temperature)
    if temperature.number() not in (None, 1):
        draft.note(
            temperature.name, "Axolotl multiplies the KL divergence by its square. Here there is no such factor."
        )
    note_changes(root, draft, _AXOLOTL_CHANGES)
    for entry in root.children():
        if entry.path[-1].startswith("kd_online_") and not entry.reason:
            entry.drop("concerns a server for the teacher. Here the training processes load distill.teacher.")
    for section in root["datasets"].sections():
        section["logprobs_field"].drop("holds stored log-probabilities, which are not read. Set distill.teacher.")
    served = root["kd_online_server_model"].text()
    draft.note(
        "distill.teacher",
        "Axolotl trains on a teacher's top-k log-probabilities, from the rows or from a server. Here the teacher "
        "itself runs beside the student, and needs memory too. Name the model that gave them"
        + (f", which the server calls {served:.200}." if served else "."),
    )


def _teacher(root: Entry, draft: Draft) -> None:
    teacher = root["teacher_model_name_or_path"]
    if isinstance(teacher.value, dict):
        draft.lose(teacher, "names several teachers, and a run has one. Choose distill.teacher.")
    else:
        model.carry_model_name("distill.teacher", teacher, teacher.text(), draft)
    note_changes(root, draft, _TEACHER_CHANGES)


def _direction(beta: Entry, usual: float, draft: Draft) -> None:
    share = _share(beta, usual)
    direction = "reverse" if share > 0.5 else "forward"
    draft.set("distill.kl", direction, beta)
    if 0 < share < 1:
        message = f"a beta of {share} asks for a generalised Jensen-Shannon divergence, which Trainwright lacks."
        draft.note("distill.kl", f"{message} The nearest was taken: {direction} KL. Its values are larger.")


def _share(entry: Entry, usual: float) -> float:
    share = entry.number()
    if share is not None and not 0 <= share <= 1:
        raise entry.wrong("a number from 0 to 1")
    return usual if share is None else share
