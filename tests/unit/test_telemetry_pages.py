"""What the pages make of telemetry."""

from types import SimpleNamespace

from trainwright.webui.pages.run import telemetry


def test_an_ended_run_shows_its_ranks_from_before_they_began_to_leave():
    samples = [SimpleNamespace(time=time, ranks=[0] * count) for time, count in enumerate([1, 2, 2, 1, 0])]
    assert [telemetry._last_seen(samples, ranks).time for ranks in (1, 2, 4)] == [3, 2, 2]
