"""An S3 server on loopback, which logs its requests and can be switched off."""

import logging
import os
import threading
import uuid
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import boto3
import pytest
from moto.server import create_backend_app
from werkzeug.serving import make_server

KEY_ID, SECRET = "DUMMYKEYIDFORTESTS", "dummy/secret+for/tests"


class Request(NamedTuple):
    method: str
    key: str


class Bucket:
    def __init__(self):
        self.name, self.port = f"bucket-{uuid.uuid4().hex[:8]}", 0
        self.log = []  # of the requests for a key that succeeded, as they ended
        self.before = lambda request: None  # may return the code and text of an error to answer with
        self._app = create_backend_app("s3")
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    def use(self, monkeypatch):
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        self._client = boto3.Session().client("s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"])
        self._client.create_bucket(Bucket=self.name)

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self._serve, threaded=True)
        self.port = self._server.server_port
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True)
        self._thread.start()

    def stop(self):
        self._server.shutdown()
        self._thread.join()

    def _serve(self, environ, start_response):
        request = Request(environ["REQUEST_METHOD"], unquote(environ["PATH_INFO"])[1:].partition("/")[2])
        if refusal := self.before(request):
            code, text = refusal
            start_response("403 Forbidden" if code == "AccessDenied" else "500 Internal Server Error", [])
            body = f"<Error><Code>{code}</Code><Message>{text}</Message></Error>".encode()
            return [b"" if request.method == "HEAD" else body]

        def logged(status, *rest):
            if status.startswith("2") and request.key:
                self.log.append(request)
            return start_response(status, *rest)

        return self._app(environ, logged)

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def keys(self, prefix=""):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def get(self, key):
        return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, data):
        self._client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self._client.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, prefix):
        for file in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())

    def requests(self, method, since=0):
        return [request.key for request in self.log[since:] if request.method == method]


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """Every S3 client of this process and its children goes to this server."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    server = Bucket()
    server.use(monkeypatch)
    yield server
    server.stop()
