"""GGUF exports and their jobs written straight from the records, with made-up figures and no llama.cpp."""

import json
import random
import time

from trainwright.backend.checkpoints.gguf.report import Divergence, GgufFile, GgufReport
from trainwright.backend.checkpoints.manifest import read_manifest
from trainwright.backend.manager.jobs.folder import JobFolder, JobSpec, JobState
from trainwright.backend.manager.jobs.kinds.export import ExportReport, _seal
from trainwright.backend.manager.kept_exports import keeping
from trainwright.backend.store.files import write_record
from trainwright.backend.store.summaries import Level

FIGURES = {
    "f16": (40_960, 0.00002, 1.0),
    "q8_0": (22_528, 0.0012, 0.984),
    "q4_k_m": (12_288, 0.0345, 0.912),
    "q2_k": (8_192, 1.75, 0.41),
}
"""Each file's size, KL divergence and top-token agreement."""
TOO_FAR = "q2_k lies nearer the base than the <b>trained</b> model."


def made_up_report(*asked):
    """f16 is always measured, and q2_k always fails."""
    files = []
    for name in dict.fromkeys(("f16", *asked)):
        size, kl, top_token = FIGURES[name]
        file = GgufFile(
            quantize=name,
            size_bytes=size,
            from_trained=Divergence(kl=kl, top_token=top_token),
            from_base=Divergence(kl=0.875, top_token=0.55),
            problems=[TOO_FAR] * (name == "q2_k"),
        )
        if name in asked and not file.problems:
            file.modelfile = f"Modelfile.{name}" if any(each.file for each in files) else "Modelfile"
            file.file = f"tiny-{name.upper()}.gguf"
        files.append(file)
    report = GgufReport(llama_cpp="b9222", files=files, positions=1234, measured_on="8 validation rows")
    report.base_from_trained = Divergence(kl=0.9, top_token=0.56)
    report.warnings = [TOO_FAR] * ("q2_k" in asked and bool(report.kept))
    return report


def write_gguf_export(run, step, *asked):
    """Its job, and the kept export unless every file failed. Returns the job's id and its report."""
    root, gguf, name = run.path.parent, made_up_report(*asked), "-".join([run.id, "step", str(step), "gguf", *asked])
    ok = bool(gguf.kept)
    report = ExportReport(ok=ok, run_id=run.id, step=step, format="gguf", kind="model", dtype="fp32", gguf=gguf)
    report.levels = [Level(number=1, name="Files", outcome="passed", summary="Written by a test.")]
    report.problems, report.warnings = [] if ok else [TOO_FAR], gguf.warnings
    if ok:
        with keeping(root, name) as folder:
            folder.mkdir()
            (folder / "README.md").write_text("---\nlibrary_name: gguf\n---\n# tiny\n\n## Recipe\nWritten by a test.\n")
            for each in gguf.kept:
                (folder / each.file).write_bytes(b"GGUF" + random.Random(each.file).randbytes(each.size_bytes - 4))
                (folder / each.modelfile).write_text(f"FROM ./{each.file}\n")
            manifest = read_manifest(run.checkpoint(step)).model_copy(update={"tensors": {}, "gguf": gguf})
            report.size_bytes, report.dir, report.name = _seal(folder, manifest), str(folder), name

    job = JobFolder(root / "jobs" / f"260101-0000-{0xB00000 + len(list(root.glob('jobs/2*'))):06x}")
    job.path.mkdir(parents=True)
    title, now = ", ".join([f"Export step {step}", "gguf", *asked]), time.time()
    spec = JobSpec(kind="export", title=title, created_at=now, run_id=run.id, step=step, root=str(root))
    write_record(job.spec_file, spec, durable=False)
    job.arguments_file.write_text(json.dumps({"format": "gguf", "quantize": asked}))
    state = JobState(status="done" if ok else "failed", ended_at=now, result=report.model_dump(mode="json"))
    write_record(job.state_file, state, durable=False)
    return job.id, report
