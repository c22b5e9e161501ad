"""The playground's process. Questions arrive as lines of JSON, and an empty line ends the answer in progress."""

import os
import queue
import threading

from trainwright.backend.core.quick_imports import quick_imports
from trainwright.backend.core.workers.side_channel import open_channel

if __name__ == "__main__":
    requests, answers = open_channel()

    with quick_imports():
        from trainwright.backend.checkpoints.playground_messages import Question, Update
        from trainwright.backend.core.workers.answers import Answerer

    waiting: queue.SimpleQueue[tuple[Question, threading.Event]] = queue.SimpleQueue()

    def listen() -> None:
        halted = threading.Event()
        for line in requests:
            if line.strip():
                waiting.put((Question.model_validate_json(line), halted := threading.Event()))
            else:
                halted.set()
        os._exit(0)

    def send(update: Update) -> None:
        answers.write(update.model_dump_json().encode() + b"\n")
        answers.flush()

    threading.Thread(target=listen, daemon=True).start()
    answerer = Answerer(send)
    while True:
        answerer.answer(*waiting.get())
