"""Telling an address that a run has ended."""

import json
import time
import urllib.request
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit

from trainwright.backend.store.summaries import RunInfo

_WAITS = (0, 2, 10)
_MOVED = (301, 302, 307, 308)
"""Not 303, which asks for a GET and leaves open whether the POST was taken."""
_MOST_REDIRECTS = 5


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET that has no body."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class _RedirectError(Exception):
    """The message says why it was not followed."""


def call_webhook(address: str, run: RunInfo) -> str | None:
    """Why it failed, if it did. The address is often a secret, and so is where it leads: neither is in any message."""
    text = f"Run {run.id} {run.status} at step {run.step:,} of {run.total_steps:,}."
    body = json.dumps({"text": text, "run": run.model_dump(mode="json")}).encode()
    fault = None
    for wait in _WAITS:
        time.sleep(wait)
        try:
            _post(address, body)
            return None
        except _RedirectError as error:
            return str(error)
        except HTTPError as error:
            fault = f"it answered {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, ValueError, HTTPException) as error:
            fault = f"it could not be reached ({type(getattr(error, 'reason', error)).__name__})"
    return fault


def _post(address: str, body: bytes) -> None:
    opener = urllib.request.build_opener(_NoRedirects)
    for _ in range(1 + _MOST_REDIRECTS):
        try:
            opener.open(urllib.request.Request(address, body, {"Content-Type": "application/json"}), timeout=10).close()
            return
        except HTTPError as error:
            error.close()
            if error.code not in _MOVED or not error.headers["Location"]:
                raise
            old, new = urlsplit(address), urlsplit(address := urljoin(address, error.headers["Location"]))
            # The body describes the run, and is for the host that the user named alone.
            if new.hostname != old.hostname or new.scheme not in (old.scheme, "https"):
                where = "another host" if new.hostname != old.hostname else "an address that is not https"
                raise _RedirectError(f"it answered {error.code}, with a redirect to {where}") from None
    raise _RedirectError(f"it redirected more than {_MOST_REDIRECTS} times")
