"""One architecture through the product, judged by stock transformers and peft on the class that its config names."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field

import peft
import torch
from safetensors import safe_open
from transformers import AutoTokenizer

from support import tiny
from support.batched import Trained
from support.families import CLASS_NAMES, family_class, make_family
from support.reference import labelled_chat
from trainwright.backend import Workspace
from trainwright.backend.errors import in_brief
from trainwright.backend.manager.scheduling.launcher import launch
from trainwright.backend.manager.scheduling.submission import create_run

TOLERANCE = 1e-4
EXACT, REFUSED, UNBUILT, CRASHED, WRONG = "exact", "refused", "not built", "crash after check", "silently wrong"
# Of uneven length, longer than a shrunk attention window, and with a start in common: every fast path has work.
ROWS = [
    {"messages": [{"role": "system", "content": "the old bird waits"}, *row["messages"]]} for row in tiny.chats(3, 4)
]
_TOWER = re.compile("vision|visual|audio|projector|connector")
_ROUTER = re.compile(r"\.(router|gate)$|\.router\.")
_SIDE_FILE = "LICENSE"
_LORA = {"lora.rank": 4, "lora.alpha": 8, "lora.dropout": 0, "train.steps": 2, "compute.activation_checkpointing": True}
_FULL = {"lora": None, "train.steps": 1, "compute.activation_checkpointing": False}


@dataclass
class Result:
    model_type: str
    verdict: str = EXACT
    reason: str = ""
    loss_error: float = 0.0
    gradient_error: float = 0.0
    ran: dict = field(default_factory=dict)
    """What the asked / ran table of the LoRA run holds, and `notes` the same entries' reasons."""
    notes: dict = field(default_factory=dict)
    idle_layers: list = field(default_factory=list)
    """Those with an adapter that text gave no gradient."""
    seconds: float = 0.0


class _EndedError(Exception):
    """With a verdict and its reason."""


def _require(holds, verdict, reason):
    if not holds:
        raise _EndedError(verdict, reason)


@contextmanager
def _failing_as(verdict, doing):
    try:
        yield
    except _EndedError as ending:
        raise _EndedError(ending.args[0], ": ".join(filter(None, (doing, ending.args[1])))) from ending
    except Exception as error:
        raise _EndedError(verdict, ": ".join(filter(None, (doing, in_brief(error))))) from error


def judge(model_type, folder, on_failure=lambda error: None):
    trial = _Trial(model_type, folder)
    try:
        trial.run()
    except _EndedError as ending:
        trial.result.verdict, reason = ending.args
        trial.result.reason = reason.replace(str(trial.base), "the model")
        on_failure(ending)
    return trial.result


class _Trial:
    def __init__(self, model_type, folder):
        self.result, self.folder, self.base = Result(model_type), folder, folder / model_type
        self.workspace = Workspace(folder / "runs")
        self.config = {
            "task": "sft",
            "model.name": str(self.base),
            "data.train": str(tiny.write_jsonl(folder / "chats.jsonl", ROWS)),
            "data.eval_fraction": 0,
            "train.batch_size": len(ROWS),
            # The change in a weight is then its gradient times the rate.
            "train.optimizer": "sgd",
            "train.schedule": "constant",
            "train.warmup_steps": 0,
            "train.max_grad_norm": 0,
            "compute.devices": "cpu",
            "compute.processes": 1,
            "compute.precision": "fp32",
            "checkpoint.every_steps": 1,
            "eval.samples": 0,
        }

    def run(self):
        with _failing_as(UNBUILT, ""):
            make_family(self.base, self.result.model_type)
            (self.base / _SIDE_FILE).write_text(_SIDE_FILE)
            base = self._load(self.base)
        with _failing_as(CRASHED, ""):
            report, adaptable = self.workspace.plan(self.config | _LORA)
            if not adaptable:
                self._plan(_FULL)
        with _failing_as(CRASHED, "it passes check, but stock transformers cannot train it"):
            tokenizer = AutoTokenizer.from_pretrained(self.base)
            self.rows = [tuple(map(torch.tensor, labelled_chat(tokenizer, row))) for row in ROWS]
            self.base_logits = self._logits(base)
            loss, gradients = self._loss_and_gradients(base)
        # A step of length 1 stands far above the weights' rounding, whatever the gradient's size.
        self.rate = 1 / _norm(gradients.values())
        if adaptable:
            self._adapt_and_merge(loss)
        with _failing_as(CRASHED, "full fine-tuning"):
            full = self._train(_FULL)
        with _failing_as(WRONG, "full fine-tuning"):
            self._require_causal(base)
            self._compare_loss(full.losses[0], loss)
            self._compare_step(base, self._load_whole(full.model_dir), gradients)
        _require(adaptable, REFUSED, f"only with LoRA, and full fine-tuning is exact: {_errors(report)}")

    def _adapt_and_merge(self, first_loss):
        with _failing_as(CRASHED, "LoRA"):
            adapted = self._train(_LORA)
        with _failing_as(WRONG, "LoRA"):
            self._compare_loss(adapted.losses[0], first_loss)
            logits = self._judge_adapter(adapted)
        with _failing_as(CRASHED, "the merge"):
            report = self.workspace.export(adapted.folder.id, self.folder / "merged", merge=True)
            _require(report.ok, CRASHED, " ".join(report.problems))
        with _failing_as(WRONG, "the merge"):
            merged = self._load_whole(self.folder / "merged")
            error = _difference(self._logits(merged), logits)
            _require(error <= TOLERANCE, WRONG, f"its logits are {error:.1e} from those of base plus adapter")
            self._require_only_adapted_changed(merged)

    def _plan(self, changes):
        report, plan = self.workspace.plan(self.config | changes)
        _require(plan, REFUSED, _errors(report))
        return plan

    def _train(self, changes):
        folder = create_run(self.workspace.runs_dir, self._plan(changes | {"train.learning_rate": self.rate}))
        folder.ranks.mkdir(exist_ok=True)
        folder.update_state(status="stopped", attempt=1)
        status = launch([folder], folder.spec().compute, []).wait()
        trained = Trained(folder)
        print(folder.log_file.read_text())
        _require(status == 0, CRASHED, trained.failure or f"its rank ended with status {status}")
        if not self.result.ran:
            self.result.ran = trained.ran
            self.result.notes = {key: entry.note for key, entry in trained.history.observed.items()}
        verdict = self.workspace.verify(folder.id, folder.spec().recipe.steps, behaviour=True)
        unproved = [level.summary for level in verdict.levels if level.outcome != "passed"]
        _require(verdict.ok and not unproved, CRASHED, " ".join(verdict.problems or unproved))
        return trained

    def _judge_adapter(self, run):
        """By its second step: A has no gradient in the first, while B is zero. Returns the logits that it gives."""
        before, after = (
            peft.PeftModel.from_pretrained(
                self._load(self.base), run.folder.checkpoint(step) / "model", is_trainable=True
            )
            for step in (1, 2)
        )
        loss, gradients = self._loss_and_gradients(before)
        self._compare_loss(run.losses[1], loss)
        self._compare_step(before, after, gradients)
        adapted = {name: layer.lora_B["default"] for name, layer in after.named_modules() if hasattr(layer, "lora_B")}
        self.adapted = {name.removeprefix("base_model.model.") + ".weight" for name in adapted}
        idle = [name for name, layer in adapted.items() if not layer.weight.any()]
        self.result.idle_layers = [name.removeprefix("base_model.model.") for name in idle]
        astray = [name for name in idle if _TOWER.search(name)] + list(filter(_ROUTER.search, adapted))
        _require(not astray, WRONG, f"the adapter lies in a tower or a router, at {astray[:3]}")
        logits = self._logits(after)
        _require(_difference(logits, self.base_logits) > 10 * TOLERANCE, WRONG, "the adapter changes nothing")
        return logits

    def _require_only_adapted_changed(self, merged):
        """Logits of text cannot show what became of a tower."""
        base = self._load(self.base)
        adapted = {base.get_parameter(name).data_ptr() for name in self.adapted}
        found = merged.state_dict()
        changed = [
            name
            for name, value in base.state_dict().items()
            if value.data_ptr() not in adapted and not torch.equal(value, found[name])
        ]
        _require(not changed, WRONG, f"it changed tensors that have no adapter, such as {changed[:3]}")

    def _load(self, folder):
        kind = family_class(self.result.model_type)
        model, report = kind.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
        lost = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
        if folder == self.base:
            _require(not lost, UNBUILT, "transformers cannot load the weights that it has saved for this model type")
        _require(not lost, WRONG, f"{kind.__name__} finds no weights for {lost[:3]}")
        return model

    def _load_whole(self, folder):
        lost = sorted(_tensor_names(self.base) - _tensor_names(folder))
        _require(not lost, WRONG, f"it lacks {len(lost)} of the base's tensors, such as {lost[:3]}")
        _require((folder / _SIDE_FILE).is_file(), WRONG, f"it lacks the base's {_SIDE_FILE}")
        named = (folder / "config.json").read_text()
        _require(f'"{CLASS_NAMES[self.result.model_type]}"' in named, WRONG, "its config names another class")
        return self._load(folder)

    def _logits(self, model, ids=None):
        with torch.no_grad():
            return model.eval()(input_ids=(self.rows[0][0] if ids is None else ids)[None], use_cache=False).logits[0]

    def _loss_and_gradients(self, model):
        """Each row by itself, so that not even padding is taken on trust."""
        model.train()
        total = 0
        for ids, labels in self.rows:
            logits = model(input_ids=ids[None], use_cache=False).logits[0]
            total += torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")
        loss = total / sum(int((labels != -100).sum()) for _, labels in self.rows)
        loss.backward()
        return loss.item(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}

    def _require_causal(self, model):
        ids = self.rows[0][0].clone()
        half = len(ids) // 2
        ids[half:] = ids[half:].flip(0)
        error = _difference(self._logits(model, ids)[:half], self.base_logits[:half])
        _require(error <= TOLERANCE, WRONG, f"a token sees those after it, which move its logits by {error:.1e}")

    def _compare_loss(self, found, expected):
        error = abs(found - expected) / expected
        _require(error <= TOLERANCE, WRONG, f"its loss is {found:.6f}, and stock's {expected:.6f}")
        self.result.loss_error = max(self.result.loss_error, error)

    def _compare_step(self, before, after, gradients):
        """Each tensor against its own gradient's norm, or a hundredth of the whole gradient's if that is more."""
        least, moved = _norm(gradients.values()) / 100, dict(after.named_parameters())
        errors = {}
        for name, weight in before.named_parameters():
            gradient = gradients.get(name, torch.zeros(()))
            expected = weight.detach().add(gradient, alpha=-self.rate)
            errors[name] = _norm([moved[name].detach() - expected]) / self.rate / max(_norm([gradient]), least)
        name = max(errors, key=errors.get)
        _require(errors[name] <= TOLERANCE, WRONG, f"the gradient of {name} is {errors[name]:.1e} from stock's")
        self.result.gradient_error = max(self.result.gradient_error, errors[name])


def _errors(report):
    return " ".join(error.message for error in report.errors)


def _norm(tensors):
    return float(torch.stack([each.double().norm() for each in tensors]).norm().nan_to_num(torch.inf))


def _difference(found, expected):
    """As a share of the largest logit. Some models rule tokens out with the lowest number that there is."""
    used = expected > -1e30
    return float(((found - expected)[used].abs().max() / expected[used].abs().max()).nan_to_num(torch.inf))


def _tensor_names(folder):
    names = set()
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names |= set(tensors.keys())
    return names
