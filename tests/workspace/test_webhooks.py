"""A webhook that redirects gets its POST, or the run gets an alert."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.commands import folder_of, until
from trainwright.backend.manager.supervision.webhook import call_webhook
from trainwright.backend.store.files import write_record


@pytest.fixture
def server():
    """It answers each path of `redirects` with a status and a location, and takes anything sent to another."""
    redirects, taken = {}, []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, location = redirects.get(self.path, (204, None))
            if status == 204:
                taken.append((self.command, self.path, body and json.loads(body)["run"]["status"]))
            self.send_response(status)
            if location:
                self.send_header("Location", location)
            self.end_headers()

        do_GET = do_POST = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", redirects, taken
        server.shutdown()


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_followed_with_the_same_post(server, copy_of, status):
    origin, redirects, taken = server
    redirects |= {"/secret": (status, "secret/"), "/secret/": (status, f"{origin}/new")}
    assert call_webhook(f"{origin}/secret", copy_of("lora")) is None
    assert taken == [("POST", "/new", "finished")]


@pytest.mark.parametrize(
    ("status", "location", "fault"),
    [
        (303, "/secret-too", "it answered 303"),
        (301, None, "it answered 301"),
        (301, "/secret", "it redirected more than 5 times"),
        (307, "http://localhost:PORT/secret-too", "it answered 307, with a redirect to another host"),
    ],
)
def test_a_redirect_that_is_not_followed_is_a_fault(server, copy_of, status, location, fault):
    origin, redirects, taken = server
    redirects["/secret"] = (status, location and location.replace("PORT", origin.rpartition(":")[2]))
    assert (call_webhook(f"{origin}/secret", copy_of("lora")), taken) == (fault, [])


@pytest.mark.parametrize("status", [301, 303])
def test_a_supervisor_delivers_or_raises_an_alert(server, workspace, copy_of, status):
    """The run has its final model, so it finishes without that checkpoint's state, and without training again."""
    origin, redirects, taken = server
    redirects["/secret"] = (status, "/secret-too")
    run = folder_of(copy_of("lora"))
    spec = run.spec()
    report = spec.config.report.model_copy(update={"webhook": f"{origin}/secret"})
    write_record(run.spec_file, spec.model_copy(update={"config": spec.config.model_copy(update={"report": report})}))
    shutil.rmtree(run.checkpoint(6) / "state")
    run.update_state(status="stopped")
    events = run.events_file.read_bytes()

    workspace.resume(run.id)
    until(lambda: taken or workspace.show(run.id).alerts)
    alert = "Step 6: The webhook was not told of the end: it answered 303. Check report.webhook."
    expected = ([("POST", "/secret-too", "finished")], []) if status == 301 else ([], [alert])
    assert (taken, workspace.show(run.id).alerts) == expected
    assert run.events_file.read_bytes() == events
