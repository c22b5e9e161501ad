"""A small reverse proxy on this machine, which serves a console under a sub-path as nginx would."""

import contextlib
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/tools/trainwright"


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        proxy = self.server
        if not self.path.startswith(f"{PREFIX}/"):
            proxy.strays.append(self.path)
            self.send_error(404)
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name.lower() not in ("host", "connection")}
        headers["X-Forwarded-Host" if proxy.rewrites else "Host"] = self.headers["Host"]
        # The browser or the console may leave at any moment.
        with (
            contextlib.closing(HTTPConnection("127.0.0.1", proxy.console_port)) as console,
            contextlib.suppress(Exception),
        ):
            console.request(self.command, self.path.removeprefix(PREFIX * proxy.rewrites), body or None, headers)
            answer = console.getresponse()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while chunk := answer.read1():
                self.wfile.write(chunk)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = relay

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def reverse_proxy(console, rewrites=True):
    """One that `rewrites` takes the prefix off, and puts the console's address in Host; the other changes nothing."""
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), _Relay, bind_and_activate=False)
    proxy.request_queue_size = 128
    proxy.server_bind()
    proxy.server_activate()
    proxy.console_port, proxy.rewrites, proxy.strays = int(console.port), rewrites, []
    proxy.root = f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
    threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield proxy
    finally:
        proxy.shutdown()
        proxy.server_close()
