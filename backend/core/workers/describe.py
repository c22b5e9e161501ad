"""The process that describes a model."""

from pathlib import Path

from trainwright.backend.config.schema import ModelConfig
from trainwright.backend.core.workers.description import describe
from trainwright.backend.preflight.models import Described
from trainwright.backend.workers import send


def main(folder: str, task: str, model: str) -> None:
    try:
        describe(Path(folder), task, ModelConfig.model_validate_json(model))
    except Exception as error:
        cause = "it needs model.trust_remote_code" if "trust_remote_code" in str(error) else str(error).strip()
        cause = cause.partition("\n")[0].rstrip(".") or type(error).__name__
        send(Described(obstacle=cause))
        raise SystemExit(cause) from None  # Earlier releases read it from standard error.
    send(Described())
