"""Finding a step's best and worst samples, without reading those of the other steps."""

import contextlib
import mmap

from trainwright.backend.store.events import StepSamples
from trainwright.backend.store.run_folder.folder import RunFolder


def read_samples(run: RunFolder, step: int) -> StepSamples | None:
    """Those of the last attempt that reached the step."""
    mark = b'"step":%d,"best":' % step  # Inside a text, its quotes would be escaped.
    with (
        contextlib.suppress(OSError, ValueError),  # The file may be missing or empty.
        run.samples_file.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines,
    ):
        at = len(lines)
        while (at := lines.rfind(mark, 0, at)) >= 0:
            with contextlib.suppress(ValueError):  # Half a line from a killed writer.
                return StepSamples.model_validate_json(lines[lines.rfind(b"\n", 0, at) + 1 : lines.find(b"\n", at)])
    return None
