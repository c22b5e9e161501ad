"""The playground's process. Questions arrive as lines of JSON, and an empty line ends the answer in progress."""

import os
import queue
import sys
import threading

from trainwright.backend.checkpoints.playground_messages import Question
from trainwright.backend.core.workers.answers import Answerer
from trainwright.backend.workers import send


def main() -> None:
    waiting: queue.SimpleQueue[tuple[Question, threading.Event]] = queue.SimpleQueue()

    def listen() -> None:
        halted = threading.Event()
        for line in sys.stdin.buffer:
            if line.strip():
                waiting.put((Question.model_validate_json(line), halted := threading.Event()))
            else:
                halted.set()
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    answerer = Answerer(send)
    while True:
        answerer.answer(*waiting.get())
