"""Every task and metric, declared once. No other code branches on a task's name: it asks the task's `TaskSpec`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from trainwright.backend.units import number, percent

RowKind = Literal[
    "chat",
    "text",
    "labelled text",
    "scored text",
    "tagged words",
    "source and target",
    "preference pair",
    "rated chat",
    "prompt",
]
Head = Literal["causal_lm", "masked_lm", "seq2seq_lm", "classifier", "scorer", "tagger"]

PAIR_HINT = "The first text, then a blank line, then the second"
"""What the playground asks for, if the run's rows were sentence pairs."""


@dataclass(frozen=True)
class MetricSpec:
    name: str
    title: str
    lower_is_better: bool = False
    is_share: bool = False
    """A value from 0 to 1, which is shown as a percentage."""

    def format(self, value: float | None) -> str:
        return percent(value) if self.is_share else number(value)

    def cost(self, value: float) -> float:
        """The lower, the better."""
        return value if self.lower_is_better else -value


LOSS = MetricSpec("loss", "loss", lower_is_better=True)
PERPLEXITY = MetricSpec("perplexity", "perplexity", lower_is_better=True)
"""`evaluate` gives it for language models."""
REWARD = MetricSpec("reward", "reward")
"""The weighted sum of a run's rewards. Each of those also has a score of its own, named by `reward_metric`."""
_ACCURACY = MetricSpec("accuracy", "accuracy", is_share=True)
_MACRO_F1 = MetricSpec("macro_f1", "macro F1", is_share=True)
_ENTITY_F1 = MetricSpec("entity_f1", "entity F1", is_share=True)
_REWARD_ACCURACY = MetricSpec("reward_accuracy", "reward accuracy", is_share=True)
_REWARD_MARGIN = MetricSpec("reward_margin", "reward margin")
_ROUGE_L = MetricSpec("rouge_l", "ROUGE-L", is_share=True)

TEXT_METRICS = {
    metric.name: metric
    for metric in (
        MetricSpec("exact_match", "exact match", is_share=True),
        MetricSpec("final_number", "final-number match", is_share=True),
        _ROUGE_L,
        MetricSpec("chrf", "chrF", is_share=True),
        MetricSpec("valid_json", "valid JSON", is_share=True),
    )
}
"""Those of a generated answer against its reference. `scoring/text.py` computes them."""
CUSTOM_METRIC = "FILE.py:FUNCTION"
CUSTOM_PATTERN = r"(?:.*/)?([^/]+\.py):([^\W\d]\w*)"
_CUSTOM = re.compile(f"{CUSTOM_PATTERN}(:lower)?")

BUILT_IN_REWARDS = ("exact_match", "final_number", "pattern", "valid_json", "length", "reward_model")
_REWARD_PREFIX = "reward/"


@dataclass(frozen=True)
class TaskSpec:
    name: str
    title: str
    code: str
    """Its subclass of `Task` in `core/tasks`, as `module.Class`."""
    rows: RowKind
    head: Head = "causal_lm"
    metrics: tuple[MetricSpec, ...] = ()
    """The validation scores besides the loss, the main one first."""
    best_by: MetricSpec = LOSS
    multi_label_metrics: tuple[MetricSpec, ...] = ()
    """Those in their place where a row can have several labels. The first then picks the best checkpoint."""
    learning_rates: tuple[float, float] = (2e-4, 2e-5)
    """The defaults with LoRA, and for full fine-tuning."""
    has_beta: bool = False
    has_reference: bool = False
    """Whether its scores are relative to a reference model."""
    has_validation_loss: bool = True
    section: Literal["grpo", "distill"] | None = None
    """The part of the config that only this task reads."""
    takes_images: bool = False
    prompt_hint: str = "A message to answer"
    """What the playground asks for."""

    def given(self, multi_label: bool) -> Self:
        """With just the metrics of a run on such data."""
        metrics, best_by = self.metrics, self.best_by
        if multi_label:
            metrics, best_by = self.multi_label_metrics, self.multi_label_metrics[0]
        return replace(self, metrics=metrics, best_by=best_by, multi_label_metrics=())

    @property
    def all_metrics(self) -> list[MetricSpec]:
        return list(dict.fromkeys((*[LOSS] * self.has_validation_loss, *self.metrics, *self.multi_label_metrics)))

    @property
    def score_names(self) -> list[str]:
        return [metric.name for metric in self.all_metrics]

    @property
    def uses_chat_template(self) -> bool:
        return self.rows in ("chat", "preference pair", "rated chat", "prompt")

    @property
    def samples(self) -> bool:
        """Whether it trains on answers that the model writes as it goes."""
        return self.rows == "prompt"

    @property
    def has_rewards(self) -> bool:
        return REWARD in self.metrics

    @property
    def adds_special_tokens(self) -> bool:
        """Whether each sequence gets the tokenizer's own frame, such as [CLS] and [SEP]."""
        return self.head != "causal_lm" and not self.uses_chat_template

    @property
    def sequences_per_row(self) -> int:
        return 2 if self.rows in ("preference pair", "source and target") else 1

    @property
    def generates(self) -> bool:
        return self.head in ("causal_lm", "seq2seq_lm")

    @property
    def takes_text_metrics(self) -> bool:
        """Whether each row has a reply to score an answer against. A rated chat's may be one to avoid."""
        return self.generates and self.rows in ("chat", "source and target", "preference pair")

    @property
    def chats(self) -> bool:
        """Whether its model can hold a conversation."""
        return self.head == "causal_lm" and self.uses_chat_template

    @property
    def has_new_head(self) -> bool:
        """Whether its head is made for the data, and so is new unless the base model has that very one."""
        return self.head in ("classifier", "scorer", "tagger")


def _preference(name: str, title: str, code: str, rows: RowKind, *metrics: MetricSpec) -> TaskSpec:
    return TaskSpec(name, title, code, rows, metrics=metrics, learning_rates=(5e-5, 2e-6), has_beta=True)


_SPECS = (
    TaskSpec("sft", "Supervised fine-tuning (SFT)", "causal.CausalTask", "chat", takes_images=True),
    TaskSpec("pretrain", "Pre-training on text", "causal.CausalTask", "text", prompt_hint="A text to continue"),
    TaskSpec(
        "mlm",
        "Masked language modelling",
        "masked.MaskedTask",
        "text",
        "masked_lm",
        learning_rates=(2e-4, 5e-5),
        prompt_hint="A text with [MASK] where a word is to be filled in",
    ),
    TaskSpec(
        "classify",
        "Text classification",
        "classify.ClassifyTask",
        "labelled text",
        "classifier",
        metrics=(_ACCURACY, _MACRO_F1),
        best_by=_ACCURACY,
        multi_label_metrics=(MetricSpec("micro_f1", "micro F1", is_share=True), _MACRO_F1, _ACCURACY),
        learning_rates=(2e-4, 5e-5),
        prompt_hint="A text to label",
    ),
    TaskSpec(
        "regress",
        "Text regression",
        "regress.RegressTask",
        "scored text",
        "scorer",
        metrics=(
            MetricSpec("spearman", "Spearman correlation"),
            MetricSpec("pearson", "Pearson correlation"),
            MetricSpec("mae", "mean absolute error", lower_is_better=True),
        ),
        learning_rates=(2e-4, 5e-5),
        prompt_hint="A text to score",
    ),
    TaskSpec(
        "tag",
        "Token classification (tagging)",
        "tag.TagTask",
        "tagged words",
        "tagger",
        metrics=(
            _ENTITY_F1,
            MetricSpec("entity_precision", "entity precision", is_share=True),
            MetricSpec("entity_recall", "entity recall", is_share=True),
            _ACCURACY,
        ),
        best_by=_ENTITY_F1,
        learning_rates=(2e-4, 5e-5),
        prompt_hint="A text whose words are to be tagged",
    ),
    TaskSpec(
        "seq2seq",
        "Sequence to sequence",
        "seq2seq.Seq2SeqTask",
        "source and target",
        "seq2seq_lm",
        metrics=(_ROUGE_L,),
        learning_rates=(2e-4, 2e-4),
        prompt_hint="A text to translate or summarise",
    ),
    replace(
        _preference(
            "dpo", "Preference tuning: DPO", "preference.DpoTask", "preference pair", _REWARD_ACCURACY, _REWARD_MARGIN
        ),
        has_reference=True,
        takes_images=True,
    ),
    _preference(
        "orpo", "Preference tuning: ORPO", "preference.OrpoTask", "preference pair", _REWARD_ACCURACY, _REWARD_MARGIN
    ),
    replace(
        _preference(
            "kto", "Thumbs up and down: KTO", "preference.KtoTask", "rated chat", _REWARD_MARGIN, _REWARD_ACCURACY
        ),
        has_reference=True,
    ),
    TaskSpec(
        "reward",
        "Reward model",
        "reward.RewardTask",
        "preference pair",
        "scorer",
        metrics=(_REWARD_ACCURACY, _REWARD_MARGIN),
        prompt_hint="A message, then a blank line, then a reply to score",
    ),
    TaskSpec(
        "grpo",
        "Reinforcement learning from rewards: GRPO",
        "grpo.GrpoTask",
        "prompt",
        metrics=(REWARD,),
        best_by=REWARD,
        learning_rates=(2e-5, 1e-6),
        has_validation_loss=False,
        section="grpo",
    ),
    TaskSpec("distill", "Distillation from a teacher", "distill.DistillTask", "chat", section="distill"),
)
TASKS = {task.name: task for task in _SPECS}
ON_POLICY_DISTILL = "on-policy distill"
VARIANTS = TASKS | {ON_POLICY_DISTILL: replace(TASKS["distill"], code="distill.OnPolicyDistillTask", rows="prompt")}
"""By `RunConfig.variant`: the tasks, and those forms of them that read other rows."""
METRICS = {metric.name: metric for task in _SPECS for metric in task.all_metrics} | TEXT_METRICS


def is_custom_metric(name: str) -> bool:
    """Whether it is `FILE.py:FUNCTION`, as a user gives it."""
    return bool(re.fullmatch(CUSTOM_PATTERN, name))


def custom_metric(file: str, function: str, lower_is_better: bool) -> MetricSpec:
    """Its name leaves out the folder and tells the direction, so that runs can be ranked by the name alone."""
    file = re.sub(r"[^\w.-]", "_", file)  # It goes into the index's JSON paths and the card's Markdown.
    return MetricSpec(f"{file}:{function}{':lower' * lower_is_better}", f"{function} ({file})", lower_is_better)


def reward_name(given: str) -> str:
    """Of an item of `grpo.rewards`, in curves and messages. A user's function goes without its folder."""
    found = re.fullmatch(CUSTOM_PATTERN, given)
    return custom_metric(found[1], found[2], False).name if found else given


def reward_metric(name: str) -> MetricSpec:
    """The score of one reward alone, before its weight."""
    return MetricSpec(_REWARD_PREFIX + name, f"{name} reward")


def is_reward_score(name: str) -> bool:
    return name.startswith(_REWARD_PREFIX)


def metric_spec(name: str) -> MetricSpec | None:
    """Of a built-in metric, a reward or a user's function, by the name that its scores have. None for any other."""
    if is_reward_score(name):
        return reward_metric(name.removeprefix(_REWARD_PREFIX))
    found = _CUSTOM.fullmatch(name)
    return custom_metric(found[1], found[2], bool(found[3])) if found else METRICS.get(name)


def known_metrics(names: Iterable[str]) -> list[MetricSpec]:
    """Those among these names: the built-in ones in their usual order, then users' functions."""
    given = set(names)
    ordered = [*(name for name in METRICS if name in given), *sorted(given - METRICS.keys())]
    return [metric for name in ordered if (metric := metric_spec(name))]


def is_text_score(name: str) -> bool:
    """Whether a score of this name is one of generated answers."""
    return name in TEXT_METRICS or bool(_CUSTOM.fullmatch(name) and not is_reward_score(name))


def stored_metric(name: str) -> MetricSpec:
    """A stored run can have a score that no task declares any more."""
    return metric_spec(name) or MetricSpec(name, name)


if TYPE_CHECKING:  # mypy cannot follow a Literal that is built at run time.
    TaskName = str
    MetricName = str
    RewardName = str
else:
    TaskName, MetricName, RewardName = Literal[*TASKS], Literal[*METRICS], Literal[*BUILT_IN_REWARDS]
