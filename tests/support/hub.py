"""A stand-in for the Hugging Face hub on this machine, which serves folders as repositories."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "a" * 40
_ADDRESS = re.compile(r"/(api/)?(?:datasets/|models/)?([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?")


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        api, name, verb, path = _ADDRESS.fullmatch(unquote(urlsplit(self.path).path)).groups("")
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        root = self.server.folder / name
        if not root.is_dir():
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (root / path).exists():
            return self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        if not api:
            return self._file((root / path).read_bytes())
        if verb == "tree":
            found = (root / path).glob("**/*" if "recursive=true" in self.path.lower() else "*")
        else:
            found = [root / each for each in parse_qs(asked).get("paths", ()) if (root / each).exists()]
        entries = [
            {"type": "file" if file.is_file() else "directory", "oid": COMMIT, "size": file.stat().st_size}
            | {"path": str(file.relative_to(root))}
            for file in found
        ]
        body = entries if verb in ("tree", "paths-info") else {"id": name, "sha": COMMIT}
        return self._send(200, json.dumps(body).encode(), {})

    do_GET = do_HEAD = do_POST = answer

    def _file(self, content):
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self._send(200, content, headers)
        return self._send(206, content[int(span[1]) : int(span[2] or len(content)) + 1], headers)

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.bytes_sent, server.address = folder, 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
