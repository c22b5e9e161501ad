import os
import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainwright.backend.config.schema import ReportConfig
from trainwright.backend.core.monitor import trackers as tracking
from trainwright.backend.store.events import Alert


def started(run, *names):
    spec, warnings = run.folder.spec(), []
    spec.config = spec.config.model_copy(update={"report": ReportConfig(trackers=list(names))})

    def warn(message):  # As a reporter does, it records the warning as an event.
        warnings.append(message)
        trackers.record(Alert(step=0, message=message))

    trackers = tracking.Trackers(run.folder, spec, warn)
    return trackers, warnings


def test_tensorboard_shows_each_step_once_across_a_resume(run_of, monkeypatch):
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", 120)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    run = run_of("whole")
    lost = run.steps[1].model_copy(update={"loss": 99.0})
    for resume_step, events in ((0, [run.steps[0], lost]), (1, [*run.steps[1:], run.history.evaluations[-1]])):
        run.folder.update_state(resume_step=resume_step)
        trackers, warnings = started(run, "tensorboard")
        for event in events:
            trackers.record(event)
        trackers.close()
        assert warnings == []
    board = EventAccumulator(str(run.folder.path / "trackers/tensorboard")).Reload()
    shown = [(point.step, round(point.value, 4)) for point in board.Scalars("train/loss")]
    assert shown == [(step.step, round(step.loss, 4)) for step in run.steps]
    assert [point.step for point in board.Scalars("eval/loss")] == [3]
    assert not any(b"secret" in file.read_bytes() for file in run.folder.path.glob("trackers/**/*.*") if file.is_file())


def test_a_missing_or_hanging_tracker_costs_one_warning_and_no_time(run_of, tmp_path, monkeypatch):
    (tmp_path / "accelerate.py").write_text("import time; time.sleep(600)")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['wandb'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", 0.5)
    run = run_of("whole")
    (trackers, warnings), step = started(run, "tensorboard", "wandb"), run.steps[0]
    began = time.monotonic()
    for _ in range(5000):  # Far more than a pipe holds.
        trackers.record(step)
    assert time.monotonic() - began < 2
    while not warnings and time.monotonic() - began < 60:
        time.sleep(0.05)
        trackers.record(step)
    trackers.close()
    assert len(warnings) == 2
    assert "wandb was given up, since it is not installed" in warnings[0]
    assert "tensorboard was given up, since it had not finished" in warnings[1]
