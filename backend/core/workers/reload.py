"""The fresh process that loads a saved folder and compares its outputs with those of the model that was trained.

A job arrives as a line of JSON on standard input, and its finding leaves as one on standard output.
"""

from trainwright.backend.core.quick_imports import quick_imports
from trainwright.backend.core.workers.side_channel import open_channel

if __name__ == "__main__":
    requests, answers = open_channel()

    with quick_imports():
        from trainwright.backend.checkpoints.outputs import Job
        from trainwright.backend.core.workers.comparing import do

    answers.write(do(Job.model_validate_json(requests.readline())).model_dump_json().encode() + b"\n")
    answers.flush()
