"""Serving an archive so that a broken download can go on from where it stopped."""

import re
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from trainwright.backend.manager.results import Archive

_RANGE = re.compile(r"bytes=([0-9]{0,20})-([0-9]{0,20})", re.IGNORECASE)


class TarResponse(Response):
    media_type = "application/x-tar"


class BytesResponse(Response):
    media_type = "application/octet-stream"


def attachment(name: str) -> str:
    """The Content-Disposition of a download. The plain name is for clients that do not read the exact one."""
    plain = re.sub(r"[^\w .+-]", "_", name, flags=re.ASCII)
    return f'attachment; filename="{plain}"' + ("" if plain == name else f"; filename*=UTF-8''{quote(name, safe='')}")


def download_response(archive: Archive, request: Request, kind: type[Response] = TarResponse) -> Response:
    tag = f'"{archive.fingerprint}"'
    headers = {"ETag": tag, "Accept-Ranges": "bytes"}
    # A part of other bytes than those that the caller already has would corrupt its file, so it gets the whole.
    resumes = request.method == "GET" and request.headers.get("if-range", tag) == tag
    part = _part(request.headers.get("range", ""), archive.size) if resumes else None
    if part is not None and not part:
        return Response(status_code=416, headers=headers | {"Content-Range": f"bytes */{archive.size}"})
    if part:
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{archive.size}"
    sent = part or range(archive.size)
    headers |= {
        "Content-Length": str(len(sent)),
        "Content-Disposition": attachment(archive.name),
    }
    content = iter(()) if request.method == "HEAD" else archive.stream(sent.start, sent.stop)
    return StreamingResponse(content, 206 if part else 200, headers, kind.media_type)


def _part(header: str, size: int) -> range | None:
    """Empty if it lies past the end. None for several ranges or a malformed one, which HTTP lets a server ignore."""
    match = _RANGE.fullmatch(header.strip())
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)
