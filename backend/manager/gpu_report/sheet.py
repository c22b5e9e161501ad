"""What a part writes on, in its own process. The runner reads it as it changes, so a kill loses nothing."""

import time
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.errors import TrainwrightError
from trainwright.backend.manager.gpu_report.report import Part, PartName, Table
from trainwright.backend.store.files import write_record
from trainwright.backend.workers import WorkerError, ask

PART_FILE, TURN_FILE = "part.json", "turn"
LOG_CHARACTERS = 6000
POLL_SECONDS = 0.05


class Sheet:
    def __init__(self, name: PartName, folder: Path) -> None:
        self.part, self.folder = Part(name=name, outcome="running"), folder

    def say(self, summary: str) -> None:
        """Also publishes every other change to the part."""
        self.part.summary = summary
        write_record(self.folder / PART_FILE, self.part, durable=False)

    def table(self, *headers: str) -> list[list[str]]:
        """A new table's rows, to add to."""
        self.part.tables.append(Table(headers=list(headers), rows=[]))
        return self.part.tables[-1].rows

    def keep_log(self, text: str) -> None:
        self.part.log += text[-LOG_CHARACTERS:] + "\n"

    def not_run(self, reason: str) -> None:
        self.part.outcome = "not run"
        self.say(reason)

    def wait_for_turn(self) -> None:
        """A part is started while the one before it runs. Until this returns it may prepare, but not use a GPU."""
        while not (self.folder / TURN_FILE).exists():
            time.sleep(POLL_SECONDS)

    def write_model(self, program: str, answer: type[BaseModel], argument: object) -> None:
        try:
            ask(program, answer, argument)
        except WorkerError as error:
            self.keep_log(error.log)
            raise TrainwrightError(f"The model could not be written, since {error}.") from None
