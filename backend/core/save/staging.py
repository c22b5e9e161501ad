"""Whether a checkpoint is staged: copied to main memory, and written from there while training goes on."""

from trainwright.backend.core.device import Group
from trainwright.backend.store.records import RunSpec
from trainwright.backend.telemetry.limits import memories
from trainwright.backend.units import size

SHARE_OF_SPARE = 0.5
"""The rest is for converting a shard, for the pages on their way to disk, and for other programs."""
SHARE_OF_ESTIMATE = 0.02
"""On a CPU the copy adds to the peak that the run was planned by, so it has to stay within that estimate's error."""


def obstacle_to_staging(spec: RunSpec, group: Group, my_bytes: int) -> str | None:
    """Every rank must call this together, and all get the same answer."""
    spare = min(memory.spare_bytes for memory in memories())
    mine = [float(rank == group.rank) for rank in range(group.size)]
    totals = group.sum(*(value * is_mine for value in (my_bytes, spare) for is_mine in mine))
    needs, spares, processes = totals[: group.size], totals[group.size :], spec.compute.processes
    if group.device.type == "cpu" and max(needs) > SHARE_OF_ESTIMATE * spec.estimate.peak_bytes:
        return f"on a CPU a copy of {size(max(needs))} would raise a rank's peak memory above its estimate"
    for node, first in enumerate(range(0, group.size, processes)):
        needed, free = sum(needs[first : first + processes]), min(spares[first : first + processes])
        if needed > SHARE_OF_SPARE * free:
            place = f" on node {node}" * (spec.compute.nodes > 1)
            return f"a copy of {size(needed)} would take over half of the {size(free)} of main memory free{place}"
    return None
