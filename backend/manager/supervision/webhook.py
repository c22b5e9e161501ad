"""Telling an address that a run has ended."""

import json
import time
import urllib.request
from http.client import HTTPException
from urllib.error import HTTPError

from trainwright.backend.store.summaries import RunInfo

_WAITS = (0, 2, 10)


def call_webhook(address: str, run: RunInfo) -> str | None:
    """Why it failed, if it did. The address is often a secret, so it is in no message."""
    text = f"Run {run.id} {run.status} at step {run.step:,} of {run.total_steps:,}."
    body = json.dumps({"text": text, "run": run.model_dump(mode="json")}).encode()
    fault = None
    for wait in _WAITS:
        time.sleep(wait)
        try:
            request = urllib.request.Request(address, body, {"Content-Type": "application/json"})
            urllib.request.urlopen(request, timeout=10).close()
            return None
        except HTTPError as error:
            fault = f"it answered {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, ValueError, HTTPException) as error:
            fault = f"it could not be reached ({type(getattr(error, 'reason', error)).__name__})"
    return fault
