"""The points and ranges that a chart is given, against plain loops."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import QueryParams

from support.written import STEP_SECONDS, TOKENS, write_run
from trainwright.backend import Workspace
from trainwright.webui.charts import CLOCK, ChartView, Series, chart
from trainwright.webui.charts.curves import Curves
from trainwright.webui.charts.points import MOST_WHOLE


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    root = tmp_path_factory.mktemp("charted")
    return Workspace(root).history(write_run(root, "run", 5000, total=1_000_000).id)


def drawn(y, history, query=""):
    series = Series("loss", np.arange(1, len(y) + 1), y, noisy=True)
    return chart("Loss", [series], ChartView.of(QueryParams(query), history)).figure


@given(st.integers(0, 2**32 - 1), st.integers(1, 40_000), st.booleans())
def test_thinning_invents_no_point_and_keeps_the_ends_the_extremes_and_a_gap(history, seed, count, zooms):
    rng = np.random.default_rng(seed)
    y = rng.uniform(1, 2, count + 1).round(3)
    start, end = sorted(rng.integers(1, count + 2, 2)) if zooms else (1, count + 1)
    end += start == end
    low, high, gap = rng.integers(start, min(end, count + 1) + 1, 3)
    y[gap - 1], y[low - 1], y[high - 1] = np.nan, 0.5, 9
    (line,) = drawn(y, history, f"zoom=step_{start}_{end}" * zooms)["lines"]
    np.testing.assert_array_equal(line["y"], y[np.array(line["x"]) - 1])
    assert line["x"][0] <= start <= min(end, count + 1) <= line["x"][-1]
    assert {low, high, gap} <= set(line["x"])
    assert len(line["x"]) <= MOST_WHOLE
    if end - start < MOST_WHOLE - 2:
        assert set(range(start, min(end, count + 1) + 1)) <= set(line["x"])


@pytest.mark.parametrize("weight", [0.6, 0.99])
def test_smoothing_is_tensorboards_even_inside_a_zoom(history, weight):
    y = np.random.default_rng(0).uniform(1, 2, 5000)
    y[[0, 2990]] = np.nan
    last, count, wanted = 0, 0, {}
    for step, value in enumerate(y, 1):
        if math.isfinite(value):
            last, count = last * weight + (1 - weight) * value, count + 1
            wanted[step] = last / (1 - weight**count)
    for zoom in ("", "step_2_30", "step_3000_3020"):
        (line,) = drawn(y, history, f"smooth={weight}&zoom={zoom}")["lines"]
        found = {step: value for step, value in zip(line["x"], line["smoothed"], strict=True) if step in wanted}
        assert found == pytest.approx({step: wanted[step] for step in found}, rel=1e-4)


def test_a_short_run_is_smoothed_as_much_as_the_long_one_beside_it(history):
    y = np.random.default_rng(0).uniform(1, 2, 1000)
    series = [Series(str(count), np.arange(count), y[:count], noisy=True) for count in (50, 1000)]
    short, long = chart("Loss", series, ChartView.of(QueryParams(), history)).figure["lines"]
    assert short["smoothed"] == long["smoothed"][:50] != short["y"]


def test_ignoring_outliers_narrows_the_scale_and_drops_no_point(history):
    y = np.append(np.linspace(2, 1, 200), 500)
    plain, ignoring = drawn(y, history), drawn(y, history, "outliers=ignore")
    assert plain["y"][1] > 500
    assert 0.9 < ignoring["y"][0] < 1 < 2 < ignoring["y"][1] < 2.1
    assert ignoring["lines"] == plain["lines"]


@pytest.mark.parametrize(("y", "is_log"), [([0, 1, 100], True), ([-1, 1, 100], False), ([0, 0], False)])
def test_a_log_scale_is_used_where_it_hides_nothing_but_zeros(history, y, is_log):
    figure = drawn(y, history, "scale=log")
    assert figure["log"] is is_log
    assert figure["y"][0] < (0 if is_log else min(y)) <= (2 if is_log else max(y)) < figure["y"][1]


def test_a_young_run_fills_its_chart_and_a_zoom_holds_the_same_steps_on_every_axis(history):
    def loss(query):
        return Curves(history, ChartView.of(QueryParams(query), history)).lead_chart([]).figure

    assert loss("")["x"] == (0, 5000)
    began = history.column("time")[0] - STEP_SECONDS
    places = {"tokens": (0, TOKENS), "time": (0, STEP_SECONDS), CLOCK: (began, STEP_SECONDS)}
    for axis, (start, each) in places.items():
        figure = loss(f"by={axis}&zoom=step_100_200")
        assert figure["x"] == pytest.approx((start + 100 * each, start + 200 * each), abs=1e-3)
        assert figure["lines"][0]["steps"] == list(range(99, 202))


@pytest.mark.parametrize(
    "query",
    [
        *(f"zoom={zoom}" for zoom in ("step_5_5", "step_9_1", "step_nan_1", "step_-1e308_1e308", "x_1_2", "step_1")),
        *("zoom=step_9000_9100", "zoom=step_-9_-1&by=clock", "zoom=clock_1_2", "zoom=step_1.2_1.4&scale=log"),
        *("smooth=1", "smooth=-1", "smooth=1e-300", "hide=training&hide=validation&scale=log&outliers=ignore"),
    ],
)
def test_any_address_gives_charts_with_finite_ranges(history, query):
    curves = Curves(history, ChartView.of(QueryParams(query), history))
    for each in [curves.lead_chart([1000]), *curves.other_charts()]:
        for start, end in (each.figure["x"], each.figure["y"]):
            assert -math.inf < start < end < math.inf


def test_the_cursor_crosses_to_the_right_time_on_both_sides_of_each_pause(history):
    paused = replace(history, table=history.table.copy())
    for step, seconds in ((1000, 40), (2510, 36_000), (2515, 90)):
        paused.column("time")[step:] += seconds
    for axis, each in (("step", 1), ("tokens", TOKENS), ("time", STEP_SECONDS)):
        link = Curves(paused, ChartView.of(QueryParams(f"by={axis}"), paused)).lead_chart([]).figure["clock"]
        np.testing.assert_allclose(np.interp(each * paused.column("step"), *link), paused.column("time"), 0, 0.1)


def test_a_loss_that_was_never_finite_is_not_called_unrecorded(history):
    broken = replace(history, table=history.table[:5].copy(), evaluations=[])
    broken.column("loss")[:] = np.nan
    figure = Curves(broken, ChartView.of(QueryParams(), broken)).lead_chart([]).figure
    assert figure["marks"] == {"not finite": [1, 2, 3, 4, 5]}
