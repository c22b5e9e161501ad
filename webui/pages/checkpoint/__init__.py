"""One checkpoint's page: its verdict in words, getting it out, and scoring and trying it beside its base model."""

import gradio as gr
from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import PAIR_HINT
from trainwright.backend.manager.results import choosing
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.pages.checkpoint import export_form, serving
from trainwright.webui.pages.checkpoint.playground import Playground
from trainwright.webui.pages.evaluation import form as evaluate_form
from trainwright.webui.pages.evaluation.listing import unfinished
from trainwright.webui.pages.jobs import worth_showing
from trainwright.webui.pages.layout import region
from trainwright.webui.rendering import render

_ENDED_JOBS_SHOWN = {"export": 3, "verify": 1, "starting_point": 1}


def lay_out(workspace: Workspace) -> None:
    """`checkpoints.css` shows the parts that suit the checkpoint, by the attributes of `#subject`."""
    region()
    evaluate_form.lay_out(workspace, any_model=False)
    region("verification")
    Playground(workspace)
    with gr.Row(elem_id="getting-out"):
        with gr.Column(min_width=320, elem_id="export", elem_classes=["tw-card", "tw-form"]):
            export_form.lay_out(workspace)
            region("export-jobs")
        with gr.Column(min_width=320):
            region("curl")
    region("exports")


def view(workspace: Workspace, query: QueryParams) -> str:
    item = workspace.checkpoint(query.get("run", ""), queries.whole(query, "step"))
    details = workspace.details(item.run_id)
    spec = details.spec
    jobs = [job for job in workspace.jobs(item.run_id) if job.step == item.step]
    of_step = [each for each in workspace.evaluations(item.run_id) if each.model.step == item.step]
    ids, rewards = {job.id for job in jobs}, spec.config.grpo.rewards
    return render(
        "checkpoint.html",
        item=item,
        run=details.info,
        spec=spec,
        name=f"{item.run_id}-step-{item.step}",
        waiting=[each for each in workspace.waiting() if each.model_dir == item.model_dir and each.id not in ids],
        jobs={kind: worth_showing(jobs, kind, others) for kind, others in _ENDED_JOBS_SHOWN.items()},
        query=query,
        serving=serving.of_checkpoint(workspace, details.info.dir, item.step),
        evaluations=[each for each in of_step if each.created_at >= item.created_at],
        evaluating=unfinished(jobs),
        metrics=evaluate_form.offered_metrics(spec.config.task_spec.given(spec.data.multi_label), rewards),
        touched=workspace.recheck_touched([item]),
        exports=workspace.exports(item, wait=False),
        is_causal=spec.config.task_spec.head == "causal_lm",
        rough_sizes=choosing.rough_sizes(spec.estimate.parameters),
        llama_cpp=workspace.llama_cpp(),
        hint=PAIR_HINT if "text_pair" in spec.data.columns else spec.config.task_spec.prompt_hint,
        writes=spec.config.task_spec.generates,
        takes_images=workspace.takes_images(item.run_id),
        chats=spec.config.task_spec.chats,
    )
