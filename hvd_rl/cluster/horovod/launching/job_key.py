"""The key that horovodrun shares with a job's processes, and the signatures that it asks for at its store.

The store is where ranks learn each other's addresses, so whoever could write there could take a rank's place.
`signature.h` signs the ranks' requests.
"""

import copy
import functools
import hmac
import io
import os
import secrets
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.request import Request

VARIABLE = "HOROVOD_JOB_KEY"
HEADER = "Horovod-Signature"
_MOST_BODY_BYTES = 2**26  # a body has to be read before its signature can be checked


def create() -> bytes:
    """Returns a new key, which is from now on this process's and its ranks'."""
    os.environ[VARIABLE] = secrets.token_hex(32)
    return current()


def current() -> bytes:
    return os.environ[VARIABLE].encode()


def left_out_of(settings: Any) -> Any:
    """Returns a copy of Horovod's settings that can go on a command line."""
    public_settings = copy.copy(settings)
    public_settings.key = None
    return public_settings


def signature(method: str, path: str, body: bytes) -> str:
    return hmac.new(current(), f"{method} {path}\n".encode() + body, "sha256").hexdigest()


def signed(request: Request) -> Request:
    """Adds the signature to a request whose body, if it has one, is bytes."""
    body: Any = request.data or b""
    request.add_header(HEADER, signature(request.get_method(), request.selector, body))
    return request


class SignedRequestHandler(BaseHTTPRequestHandler):
    """Refuses every request that is not signed with the job's key."""

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if self._is_signed():
            return True
        _report_refusal(self.client_address[0])
        self.send_error(HTTPStatus.FORBIDDEN)
        return False

    def _is_signed(self) -> bool:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or float(length) > _MOST_BODY_BYTES:
            return False
        body = self.rfile.read(int(length))
        self.rfile = io.BytesIO(body)  # for the method that handles the request
        expected = signature(self.command, self.path, body)
        return hmac.compare_digest(self.headers.get(HEADER, "").encode(), expected.encode())


@functools.cache
def _report_refusal(address: str) -> None:
    """Speaks once for each address."""
    print(
        f"horovodrun: refused a request from {address} that was not signed with this job's key. "
        "If that is one of the job's hosts, run there: hvd-rl install-horovod",
        file=sys.stderr,
        flush=True,
    )
