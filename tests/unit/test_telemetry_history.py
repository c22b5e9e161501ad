"""Readings over time, against the same samples held in a plain list."""

import math
import os
import random
import time
from statistics import fmean

import pytest
from starlette.datastructures import QueryParams

from support.telemetry import gpu, sample
from trainwright.backend.manager import recorder
from trainwright.backend.telemetry import history as module
from trainwright.backend.telemetry.history import HistoryWriter, last_samples, read_history, summary_file
from trainwright.webui.charts import ChartView
from trainwright.webui.charts.readings import groups_of

BEGAN, DIP, KILLED, RESUMED, ENDED = 1_800_000_000, 5_003, 9_017, 11_000, 20_000


def curve(history, device="GPU 0", quantity="load_percent"):
    (found,) = (each for each in history.curves if (each.device, each.quantity) == (device, quantity))
    return found


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Hours of a run, with one idle second, and a kill that loses the summaries that were open."""
    file, rng, loads = tmp_path_factory.mktemp("run") / "telemetry.jsonl", random.Random(0), {}
    for seconds in (range(KILLED), range(RESUMED, ENDED)):
        writer = HistoryWriter(file, of_run=True)
        for second in seconds:
            loads[BEGAN + second] = 2 if second == DIP else rng.randint(85, 100)
            writer.append(sample(BEGAN + second, [gpu(0, loads[BEGAN + second]), gpu(1, 0, run_id=None)]))
        with file.open("a") as torn:
            torn.write('{"time":12,"ho')
    return file, loads


def test_a_whole_run_is_a_few_hundred_points_that_keep_every_extreme_and_the_gap(recorded):
    file, loads = recorded
    history = read_history(file, of_run=True)
    found, spans = curve(history), {}
    for moment, load in loads.items():
        spans.setdefault(moment // history.seconds_per_point, []).append(load)
    assert (history.first, history.last, history.complete) == (BEGAN, BEGAN + ENDED - 1, True)
    assert 100 <= len(history.times) <= 600
    assert history.times == sorted(history.times)
    gap = found.mean.index(None)
    assert history.times[gap - 1] < BEGAN + KILLED < BEGAN + RESUMED < history.times[gap + 1]
    for values, summed in ((found.low, min), (found.mean, fmean), (found.high, max)):
        assert values[:gap] + values[gap + 1 :] == pytest.approx(list(map(summed, spans.values())), abs=0.11)
    assert {each.device for each in history.curves} == {"GPU 0", "Host"}
    assert {each.quantity for each in history.curves if each.kind == "host"} == {"load_percent", "memory_bytes"}


def test_the_chart_of_hours_shows_a_dip_of_one_second(recorded):
    groups = groups_of(read_history(recorded[0], of_run=True), ChartView.of(QueryParams()), (BEGAN, BEGAN + ENDED))
    (line,) = groups["gpu"].charts[0].figure["lines"]
    assert [y for y in line["y"] if y < 88] == [2]
    assert groups["host"].lacks == "CPU temperature and CPU power: unavailable on this machine"


def test_a_zoom_reaches_single_samples(recorded):
    file, loads = recorded
    history = read_history(file, True, BEGAN + DIP - 20, BEGAN + DIP + 20)
    assert history.times == list(range(BEGAN + DIP - 21, BEGAN + DIP + 22))
    assert curve(history).mean == [loads[moment] for moment in history.times]
    assert read_history(file, True, BEGAN + KILLED + 100, BEGAN + KILLED + 200).curves == []
    assert read_history(file, True, BEGAN + ENDED + 100).curves == []


@pytest.mark.parametrize("has_summaries", [True, False], ids=["today's run", "an earlier release's"])
def test_reading_takes_hundreds_of_lines_however_long_the_run(recorded, tmp_path, monkeypatch, has_summaries):
    file, parsed, parse = recorded[0], [], module._point
    if not has_summaries:
        (file := tmp_path / file.name).symlink_to(recorded[0])
    monkeypatch.setattr(module, "_point", lambda *line: parsed.append(1) or parse(*line))
    history = read_history(file, of_run=True)
    assert len(parsed) < 800
    assert (history.complete, curve(history).mean.count(None)) == (has_summaries, 1)
    assert (history.times[0], history.times[-1]) == pytest.approx((BEGAN, BEGAN + ENDED), abs=180)


def test_a_bounded_history_stays_small_and_keeps_its_past_in_less_detail(tmp_path):
    writer = HistoryWriter(file := tmp_path / "telemetry.jsonl", of_run=False, most_bytes=20_000)
    for second in range(0, 4000, 2):
        writer.append(sample(BEGAN + second, [gpu(0, 0 if second == 100 else 90, run_id=None)]))
    assert max(each.stat().st_size for each in tmp_path.iterdir()) <= 20_000
    early, late = read_history(file, False, BEGAN, BEGAN + 300), read_history(file, False, BEGAN + 3990)
    assert (early.seconds_per_point, min(curve(early).low)) == (180, 0)
    assert (late.seconds_per_point, late.times[-1]) == (1, BEGAN + 3998)


@pytest.mark.parametrize("junk", [b"", b"\0" * 5000, b'{"time":1e999}\n{"time":5,"values":7}\n[]\n\xff\n'])
def test_damaged_files_lose_only_what_is_damaged(tmp_path, junk):
    file = tmp_path / "telemetry.jsonl"
    for each in (file, summary_file(file, 5)):
        each.write_bytes(junk)
    assert read_history(file, True).curves == []
    writer = HistoryWriter(file, of_run=True)
    for second in range(3):
        writer.append(sample(BEGAN + second, [gpu(0, second)]))
    assert curve(read_history(file, True, BEGAN, math.inf)).mean == [0, 1, 2]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("back", [5, 1000, 5000])
def test_a_clock_that_is_set_back_leaves_the_newest_samples_in_view_and_loses_none_of_a_runs(tmp_path, back, restarts):
    writer, now = HistoryWriter(file := tmp_path / "telemetry.jsonl", of_run=True), BEGAN + 2000 - back
    for second in range(2000):
        writer.append(sample(BEGAN + second, [gpu(0, 90)]))
    writer = HistoryWriter(file, of_run=True) if restarts else writer
    for second in range(60):
        writer.append(sample(now + second, [gpu(0, 5)]))
    assert [each.time for each in last_samples(file, 20)] == list(range(now + 39, now + 60))
    near, whole = read_history(file, True, now - 100), read_history(file, True)
    wanted = dict.fromkeys(range(max(BEGAN, now - 101), now), 90) | dict.fromkeys(range(now, now + 60), 5)
    assert list(zip(near.times, curve(near).mean, strict=True)) == list(wanted.items())
    assert (whole.last, curve(whole).high[-1], None in curve(whole).mean) == (now + 59, 5, False)
    assert len((file.read_text() + (tmp_path / "telemetry.set-back.jsonl").read_text()).splitlines()) == 2060


def test_the_histories_of_hosts_that_are_long_gone_are_deleted(tmp_path, monkeypatch):
    """Each start of a container is a new host."""
    ages = {"gone": 40, "resting": 20, recorder.HOST: 400}
    for host, days in ages.items():
        (file := tmp_path / recorder.HISTORY_FOLDER / host / "telemetry.jsonl").parent.mkdir(parents=True)
        file.touch()
        os.utime(file, (time.time() - days * 86_400,) * 2)

    def end():
        raise KeyboardInterrupt

    monkeypatch.setattr(recorder, "read_gpus", end)
    with pytest.raises(KeyboardInterrupt):
        recorder.record(tmp_path, recorder.HostMonitor(tmp_path))
    assert {each.name for each in (tmp_path / recorder.HISTORY_FOLDER).iterdir()} == {"resting", recorder.HOST}
