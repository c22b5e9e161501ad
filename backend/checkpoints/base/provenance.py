"""Making a model's folder say where it came from, and name its base by a place that works and is not hidden.

An adapter that was trained on another run's result names that result, never the original model, onto which peft would
load it without a word. Where the result is not there, loading fails.
"""

import contextlib
import json
from pathlib import Path

from trainwright.backend.checkpoints.base.lineage import LINEAGE_FILE, adopt_parent, lineage_at
from trainwright.backend.checkpoints.base.location import base_at_hand
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER, Manifest, file_entry
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, read_recorded, write_recorded
from trainwright.backend.checkpoints.salvage import StandInSpec, spec_or_stand_in
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_CONFIG_FILE, read_settings
from trainwright.backend.data.holds import STARTING_POINTS
from trainwright.backend.store.drafts import replace_file
from trainwright.backend.store.files import write_record
from trainwright.backend.store.run_folder import RunFolder


def with_provenance(model: Path, manifest: Manifest, run: RunFolder, base: Path | None) -> Manifest:
    """For an export. `base` is where an adapter's base was found. Returns the manifest of `model`.

    `model` holds links to a checkpoint's files, so they are replaced and never edited.
    """
    spec, source, written = spec_or_stand_in(run), manifest.live.base, [LINEAGE_FILE]
    if source and not source.revision:
        base = base or base_at_hand(source, run.path)
        if base and STARTING_POINTS in base.parts:  # An earlier release's run has no link of its own to it.
            with contextlib.suppress(OSError):
                adopt_parent(run, spec, base, may_copy=True)
            base = base_at_hand(source, run.path)
        place = base or Path(source.name)
        # All that is left to say is the name of the folder that the parent's download unpacks to.
        name = place.name if STARTING_POINTS in place.parts else str(place)
        if name != source.name:
            source = source.model_copy(update={"name": name})
            written += _rename_base(model, name)
    if not (isinstance(spec, StandInSpec) and (model / LINEAGE_FILE).exists()):  # The run may have a new name.
        write_record(model / LINEAGE_FILE, lineage_at(run, spec, manifest.progress.step), durable=False)
    files = manifest.files | {f"{MODEL_FOLDER}/{file}": file_entry(model / file) for file in written}
    return manifest.model_copy(update={"files": files, "live": manifest.live.model_copy(update={"base": source})})


def _rename_base(model: Path, name: str) -> list[str]:
    """Returns the files that it replaced."""
    recorded = read_recorded(model)
    recorded.base = recorded.base and recorded.base.model_copy(update={"name": name})
    (model / OUTPUTS_FILE).unlink()
    write_recorded(model, recorded)
    if (adapter := read_settings(model / ADAPTER_CONFIG_FILE)) is None:
        return [OUTPUTS_FILE]
    content = json.dumps(adapter | {"base_model_name_or_path": name}, indent=2)
    replace_file(model / ADAPTER_CONFIG_FILE, content.encode(), durable=False)
    return [OUTPUTS_FILE, ADAPTER_CONFIG_FILE]
