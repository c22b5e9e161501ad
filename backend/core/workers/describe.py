"""The process that describes a model. Arguments: the folder to write, the task, and the config's model as JSON."""

import sys
from pathlib import Path

from trainwright.backend.core.quick_imports import quick_imports

if __name__ == "__main__":
    with quick_imports():
        from trainwright.backend.config.schema import ModelConfig
        from trainwright.backend.core.workers.description import describe

    try:
        describe(Path(sys.argv[1]), sys.argv[2], ModelConfig.model_validate_json(sys.argv[3]))
    except Exception as error:
        # The last line of standard error is the cause that the user is shown.
        cause = "it needs model.trust_remote_code" if "trust_remote_code" in str(error) else str(error).strip()
        raise SystemExit(cause.partition("\n")[0] or type(error).__name__) from None
