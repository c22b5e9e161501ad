"""The playground: a conversation with a checkpoint, beside the same with its base model.

The two chats are all of its state, so it outlives the console. A model that does not chat takes one turn at a time.
"""

import asyncio
import html
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gradio as gr

from trainwright.backend.errors import InputError
from trainwright.backend.manager.results import Turn, Update
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui.api.checkpoints import streamed
from trainwright.webui.api.waiting import apart
from trainwright.webui.pages.checkpoint.export_form import subject_of
from trainwright.webui.pages.keeping import keep_in_tab
from trainwright.webui.pages.layout import QUIET
from trainwright.webui.rendering import render
from trainwright.webui.wording import for_console, refusals

Chat = list[dict[str, Any]]
Draft = dict[str, Any]
"""The message box's `text` and `files`."""

_LABELS = {
    "prompt": "Prompt",
    "system": "System prompt",
    "history": "The conversation",
    "images": "Images",
    "max_tokens": "Max new tokens",
    "temperature": "Temperature",
}
_HEADING = "Playground <span class='faint'>compare it with its base model. Training runs get the device first.</span>"
_ASIDE = "<i>"
"""Begins what the console says in a model's place. No text can, since it is escaped."""
_LEFT_OUT = "No answer, so this turn is left out of its side."
_FAILED = "The request failed on its way or in the console. Nothing was lost; try again."
_INTERRUPTED = "The last answer was interrupted. Retry asks again."
_REDRAW_SECONDS = 0.05


@dataclass
class _Exchange:
    prompt: str
    images: list[str]
    replies: list[str | None] = field(default_factory=lambda: [None, None])
    """Of the checkpoint and the base model, as the chats hold them."""

    def turn(self) -> Turn:
        answer, base = (
            None if each is None or each.startswith(_ASIDE) else html.unescape(each) for each in self.replies
        )
        return Turn(prompt=self.prompt, answer=answer, base_answer=base, images=list(self.images))

    def take(self, update: Update) -> None:
        reason = _aside(for_console(update.base_answer)) if update.base_answer else None
        self.replies = [
            _as_text(update.answer) if update.has_answer else None,
            _as_text(update.base_answer) if update.has_base_answer else reason,
        ]


def _as_text(text: str) -> str:
    """A chat renders HTML even when it renders no Markdown."""
    return html.escape(text, quote=False).replace('src="', "src=&quot;")  # Gradio rewrites that, for its own files.


def _aside(words: str) -> str:
    return f"{_ASIDE}{_as_text(words)}</i>"


def _read(*chats: Chat) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    for side, chat in enumerate(chats):
        number = -1
        for message in chat:
            text = "".join(part.get("text", "") for part in message["content"])
            number += message["role"] == "user"
            if message["role"] == "user" and not side:
                files = [part["file"]["path"] for part in message["content"] if "file" in part]
                exchanges.append(_Exchange(html.unescape(text), files))
            elif message["role"] != "user" and 0 <= number < len(exchanges):
                exchanges[number].replies[side] = text
    return exchanges


def _drawn(exchanges: list[_Exchange]) -> list[Chat]:
    chats: list[Chat] = [[], []]
    for each in exchanges:
        # As a typed part, since Gradio takes the indentation out of a plain string.
        asked = [*({"path": path} for path in each.images), {"type": "text", "text": _as_text(each.prompt)}]
        for chat, reply in zip(chats, each.replies, strict=True):
            chat.append({"role": "user", "content": asked})
            if (reply := _aside(_LEFT_OUT) if reply is None and each is not exchanges[-1] else reply) is not None:
                chat.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
    return chats


def _status(status: str = "", notes: Sequence[str] = (), refused: Sequence[str] = (), unfinished: bool = False) -> str:
    return render("playground_status.html", status=status, notes=notes, refusals=refused, unfinished=unfinished)


def _chat(label: str, elem_id: str) -> gr.Chatbot:
    return gr.Chatbot(
        label=label,
        elem_id=elem_id,
        height=None,
        max_height=440,
        min_width=300,
        render_markdown=False,
        latex_delimiters=[],
        allow_tags=False,
        allow_file_downloads=False,
        buttons=[],
        feedback_options=None,
    )


class Playground:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        with gr.Column(elem_id="playground", elem_classes=["tw-card", "tw-form"]):
            gr.HTML(
                f"<div class='tw'><h3>{_HEADING}</h3></div>",
                apply_default_css=False,
                js_on_load="trainwright.playground(element)",
            )
            with gr.Row(elem_id="sampling"):
                self.system = gr.Textbox(
                    label=_LABELS["system"],
                    placeholder="optional; both models get it",
                    max_lines=6,
                    min_width=280,
                    elem_classes="for-chat",
                )
                self.max_tokens = gr.Number(128, label=_LABELS["max_tokens"], scale=0, min_width=120)
                self.temperature = gr.Number(0, label=_LABELS["temperature"], step=0.1, scale=0, min_width=120)
            with gr.Row(elem_id="chats", equal_height=True):
                self.chats = [_chat("This checkpoint", "checkpoint-chat"), _chat("Base model", "base-chat")]
            self.draft = gr.MultimodalTextbox(
                label=_LABELS["prompt"],
                show_label=False,
                file_count="multiple",
                file_types=["image"],
                max_lines=8,
                submit_btn=False,
                max_plain_text_length=1 << 30,  # Or a long paste would become a file.
                elem_id="prompt",
            )
            with gr.Row(elem_id="asking"):
                self.send = gr.Button("Send", variant="primary", elem_id="send")
                self.stop = gr.Button("Stop", elem_id="stop")
                self.retry = gr.Button("Retry", elem_classes="needs-turn")
                self.undo = gr.Button("Take back", elem_classes=["needs-turn", "for-chat"])
                self.clear = gr.Button("Clear", elem_classes="needs-turn")
                self.status = gr.HTML(_status(), apply_default_css=False, elem_id="playground-status")
        self._wire()

    def _wire(self) -> None:
        settings, shown = [self.system, self.max_tokens, self.temperature], [*self.chats, self.status, self.draft]
        answering = gr.on(
            [self.draft.submit, self.send.click, self.retry.click],
            self.answer,
            [*self.chats, self.draft, *settings],
            shown,
            js="(...values) => trainwright.asking(true, values)",
            concurrency_limit=None,
            **QUIET,
        )
        for ending in (answering.then, answering.failure):  # In the browser, `then` does not follow a failure.
            ending(None, js="() => trainwright.asking(false)")
        self.stop.click(None, cancels=answering, **QUIET)
        endings = json.dumps([_status("Stopped."), _status(refused=[_FAILED])])
        interrupted = json.dumps(_status(notes=[_INTERRUPTED]))
        why = f"(status) => trainwright.stoppedOrFailed(...{endings}, status, {interrupted})"
        answering.failure(None, self.status, self.status, js=why)
        self.undo.click(self.take_back, [*self.chats, self.draft], shown, **QUIET)
        self.clear.click(None, None, [*self.chats, self.status], js="() => [[], [], '']")
        for button in (self.undo, self.clear):
            button.click(None, js="() => document.querySelector('#prompt textarea').focus()")
        keep_in_tab("playground", *self.chats, self.draft, *settings, self.status).then(
            None, self.status, self.status, js=f"(status) => trainwright.ifUnfinished(status, {interrupted})"
        )

    async def answer(
        self,
        chat: Chat,
        base_chat: Chat,
        draft: Draft,
        system: str,
        max_tokens: float | None,
        temperature: float | None,
        event: gr.EventData,
        request: gr.Request,
    ) -> AsyncIterator[list[Any]]:
        """A message that is refused stays in its box."""
        (run, step), earlier = subject_of(request), _read(chat, base_chat)
        is_retry = event.target is self.retry and bool(earlier)
        last = earlier.pop() if is_retry else _Exchange(draft["text"], draft["files"])
        try:
            chats = (await apart(self.workspace.spec, run)).config.task_spec.chats
            earlier = earlier if chats else []
            updates = await apart(
                self.workspace.ask,
                run,
                step,
                last.prompt,
                int(max_tokens or 0),
                temperature or 0,
                images=last.images,
                system=system if chats else None,
                history=[each.turn() for each in earlier],
            )
        except (InputError, OSError) as error:
            uploads = {path: Path(path).name for each in (*earlier, last) for path in each.images}
            yield [gr.skip(), gr.skip(), _status(refused=_worded(error, run, uploads)), gr.skip()]
            return
        last.replies = [None, None]
        # As an update: Gradio sends the next output as a patch, which it would apply to a bare value in place.
        emptied = gr.update(value={"text": "", "files": []}) if chats and not is_retry else gr.skip()
        yield [*_drawn([*earlier, last]), _status("Asking…", unfinished=True), emptied]
        async with aclosing(streamed(updates)) as stream:
            async for update in stream:
                last.take(update)
                words, failure = ("", [update.status]) if update.failed else (update.status, [])
                status = _status(words, update.notes, failure, unfinished=not (update.done or update.failed))
                yield [*_drawn([*earlier, last]), status, gr.skip()]
                await asyncio.sleep(_REDRAW_SECONDS)

    def take_back(self, chat: Chat, base_chat: Chat, draft: Draft) -> list[Any]:
        """The last message returns to its box, before whatever is there."""
        if not (exchanges := _read(chat, base_chat)):
            return [gr.skip()] * 4
        last = exchanges.pop()
        text = "\n".join(filter(None, [last.prompt, draft["text"]]))
        return [*_drawn(exchanges), _status(), {"text": text, "files": [*last.images, *draft["files"]]}]


def _worded(error: InputError | OSError, run: str, uploads: dict[str, str]) -> list[str]:
    """An upload is called by its name, and not by where Gradio has put it."""
    lines = refusals(error, _LABELS | {run: "This run"})
    for path, name in uploads.items():
        lines = [line.replace(path, name) for line in lines]
    return lines
