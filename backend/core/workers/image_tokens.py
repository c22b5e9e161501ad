"""Answers, for the layers that have no torch, with the text that a processor puts in an image's place."""

import sys
from pathlib import Path

from trainwright.backend.core.modeling.processor import expansions, first_line, load_processor
from trainwright.backend.preflight.processor import Expansions, ImageSizes
from trainwright.backend.workers import send


def main(folder: str, placeholder: str, trust_remote_code: str) -> None:
    processor = load_processor(Path(folder), trust_remote_code == "True")
    for line in sys.stdin.buffer:
        sizes = ImageSizes.model_validate_json(line).sizes
        try:
            send(Expansions(texts=expansions(processor, placeholder, sizes)))
        except (ValueError, ArithmeticError, RuntimeError) as error:
            send(Expansions(obstacle=first_line(error)))
