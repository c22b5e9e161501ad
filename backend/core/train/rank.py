"""The life of one rank: join the others, build the model, train, and explain any failure."""

import contextlib
import errno
import faulthandler
import gc
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist
from transformers import AutoTokenizer

from trainwright.backend.allocator import hand_back_activations
from trainwright.backend.checkpoints.base.adapter import ADAPTER_FOLDER
from trainwright.backend.checkpoints.base.location import located
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER, STATE_FOLDER, TrainerState, read_manifest
from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.packed_attention import only_kernel
from trainwright.backend.core.device import Group, join_group
from trainwright.backend.core.faults import KernelError, explain
from trainwright.backend.core.kernels.selection import Kernels
from trainwright.backend.core.modeling.weights.published import observe_base
from trainwright.backend.core.monitor import observation
from trainwright.backend.core.monitor.library_warnings import gathering_warnings
from trainwright.backend.core.monitor.loading_memory import LoadingWatch
from trainwright.backend.core.monitor.reporter import Reporter
from trainwright.backend.core.monitor.watchdog import watched
from trainwright.backend.core.save.inheritance import inherit
from trainwright.backend.core.strategies import STRATEGIES
from trainwright.backend.core.tasks import task_class
from trainwright.backend.core.train.activations import Activations, always_tiled
from trainwright.backend.core.train.adapter_values import start_from
from trainwright.backend.core.train.blocks import compile_block, repeated_blocks
from trainwright.backend.core.train.loading import load_model, observe_head
from trainwright.backend.core.train.loop import Loop
from trainwright.backend.core.train.schedule import FIRST_LOSS_SCALE
from trainwright.backend.core.train.serving import observe_cached_generation
from trainwright.backend.errors import TrainwrightError, is_disk_full
from trainwright.backend.store.events import Alert, Began, Observed
from trainwright.backend.store.model_description import TOKENIZER_FOLDER, read_description
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import HeldRun, RunFolder
from trainwright.backend.workers import wait_for_run


def main(*folders: str) -> None:
    """A run has one folder. The self-test gives several, which are trained in turn."""
    bring_output = wait_for_run()
    bring_output()
    faulthandler.enable()
    if not all(attempt(HeldRun(Path(folder))) for folder in folders):
        # Not sys.exit: tearing down the process group would wait for ranks that are waiting for this one.
        os._exit(1)
    dist.destroy_process_group()


def attempt(run: RunFolder) -> bool:
    """Whether training came to its end or to a requested stop. If not, the heartbeat says why."""
    state = run.state()
    reporter = Reporter(run, state.attempt, int(os.environ["RANK"]))
    try:
        with gathering_warnings(reporter), watched(run, reporter, run.spec().compute.compile):
            _train(run, state.resume_step, reporter)
    except BaseException as error:  # torch's distributed checkpoints raise one that is no Exception.
        try:
            explanation = explain(error, run)
            run.reserve_file.unlink(missing_ok=True)
            reporter.fail(*explanation, error.kernel if isinstance(error, KernelError) else None)
            print(error if isinstance(error, TrainwrightError) else traceback.format_exc(), file=sys.stderr, flush=True)
        except OSError as unreported:
            if is_disk_full(unreported):  # Another writer took the reserve, which leaves only the exit status.
                os._exit(errno.ENOSPC)
        return False
    finally:
        with contextlib.suppress(OSError):
            reporter.close()
    return True


def _train(run: RunFolder, resume_step: int, reporter: Reporter) -> None:
    spec = located(run)
    if resume_step < spec.inherited_steps:
        raise TrainwrightError(f"The run extends another from step {spec.inherited_steps:,}, and cannot begin earlier.")
    reporter.record(Began(step=resume_step))
    reporter.enter("starting", resume_step)
    reporter.recall(run)
    group = join_group(spec.compute, spec.config.compute.deterministic)
    reporter.device = group.device
    if spec.compute.device == "cpu" and spec.compute.activation_checkpointing:
        hand_back_activations()

    if spec.extension and task_class(spec.config.task_spec).needs_first_weights(run, spec):
        with _prepared(run, spec, group, reporter, None):
            group.wait_for_all()
        gc.collect()
    with _prepared(run, spec, group, reporter, run.checkpoint(resume_step) if resume_step else None) as (loop, kernels):
        observe(loop, kernels)
        loop.train()
    reporter.enter("done", loop.progress.step)


@contextlib.contextmanager
def _prepared(
    run: RunFolder, spec: RunSpec, group: Group, reporter: Reporter, resumed: Path | None
) -> Iterator[tuple[Loop, Kernels]]:
    """Ready for the step after the checkpoint that is `resumed`, or else for the first."""
    is_new = not reporter.step
    reporter.enter("loading the model", reporter.step)
    kind = task_class(spec.config.task_spec)
    tokenizer = AutoTokenizer.from_pretrained(
        run.base_model / TOKENIZER_FOLDER, trust_remote_code=spec.config.model.trust_remote_code
    )
    watch = LoadingWatch(group) if spec.compute.strategy != "ddp" else None
    model, network = load_model(spec, kind, tokenizer, resumed / MODEL_FOLDER if resumed else None, group.device)
    if group.rank == 0 and is_new:
        inherit(run, network)
    is_continued = not resumed and spec.recipe.adapter and spec.recipe.adapter.start
    started = {"adapter": start_from(run.base_model / ADAPTER_FOLDER, spec, model, network)} if is_continued else {}
    blocks, kernels = repeated_blocks(network), Kernels(network, spec, group)
    strategy = STRATEGIES[spec.compute.strategy](spec, group, model, blocks)
    started |= watch.finish(reporter) if watch else {}
    strategy.host.train()
    progress = read_manifest(resumed).progress if resumed else TrainerState()
    if resumed:
        strategy.load_state(resumed / STATE_FOLDER)
    if spec.extension and progress.step == spec.extension.step:
        progress.take_over(spec.extension)
    if spec.compute.precision != "fp16":
        progress.loss_scale = 1.0
    elif progress.loss_scale == 1:
        progress.loss_scale = FIRST_LOSS_SCALE

    task = kind(spec, network, strategy, tokenizer)
    with task.resources:
        task.open(run, reporter.beat_if_due)
        task.observations |= observe_head(spec, network) if is_new else {}
        task.observations |= observe_base(spec, model) | started
        if is_new and spec.config.task_spec.head == "causal_lm":
            served = task.observations["cached_generation"] = observe_cached_generation(network, strategy, tokenizer)
            if served.ran == "differs":
                reporter.record(Alert(step=0, message=served.note))
        activations = Activations(task, blocks, read_description(run.base_model), reporter)
        loop = Loop(run, task, reporter, progress)
        with only_kernel(spec.config.compute.attention), kernels.installed():
            _choose_kernels(loop, kernels)
            for block in blocks if spec.compute.compile else ():
                compile_block(block)
            activations.install()
            task.begin(run, progress.step)
            yield loop, kernels


def _choose_kernels(loop: Loop, kernels: Kernels) -> None:
    def trial_pass() -> None:
        with loop.strategy.evaluating():
            loop.strategy.forward(loop.task.trial_pass)

    step, reporter = loop.reporter.step, loop.reporter
    reporter.enter("choosing kernels", step)
    for message in kernels.choose(loop.run, step > 0, trial_pass, reporter.beat_if_due):
        reporter.record(Alert(step=step, message=message))
    reporter.enter("preparing", step)


def observe(loop: Loop, kernels: Kernels) -> None:
    """Fill the asked / ran table from one forward and backward pass, by the path of every step."""

    def one_pass(batch: Batch) -> None:
        loop.forward_backward(batch, 0.0, is_last=True)
        loop.strategy.drop_gradients()

    if loop.spec.compute.compile:
        one_pass(loop.task.observed_batch())  # Tracing calls operators too, which would be taken for ones that ran.
    batch = loop.task.observed_batch()
    kernels.dispatcher.calls.clear()
    with observation.operators_run() as operators, always_tiled():
        one_pass(batch)
    entries = observation.observe_first_pass(operators, loop.strategy, loop.task.observations) | kernels.observations()
    loop.reporter.record(Observed(step=loop.progress.step, entries=entries))
    observation.require_as_asked(entries, loop.strategy, loop.task.observations)
    if not loop.progress.step:
        kernels.require_as_asked(entries["kernels"])
