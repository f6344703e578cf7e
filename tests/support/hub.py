"""A stand-in on loopback for the routes of the Hugging Face Hub that read a dataset's repository."""

import hashlib
import threading

import flask
import pytest
from werkzeug.serving import make_server


class Hub:
    """Serves `root/OWNER/NAME/REVISION/` as the repositories. An owner called `private` needs the token."""

    token = "hf_dummytokenfortests"

    def __init__(self, root):
        self.root = root
        self.downloads = []
        app = flask.Flask("hub")
        app.get("/api/models/<path:name>")(lambda name: _refuse(401, "RepoNotFound"))
        app.get("/api/datasets/<owner>/<name>", defaults={"revision": "main"})(self._info)
        app.get("/api/datasets/<owner>/<name>/revision/<revision>", endpoint="revision")(self._info)
        app.get("/api/datasets/<owner>/<name>/tree/<revision>", defaults={"path": ""})(self._tree)
        app.get("/api/datasets/<owner>/<name>/tree/<revision>/<path:path>", endpoint="subtree")(self._tree)
        app.get("/datasets/<owner>/<name>/resolve/<revision>/<path:path>")(self._file)
        # Only older clients ask these three.
        app.post("/api/datasets/<owner>/<name>/paths-info/<revision>")(self._paths_info)
        app.get("/api/datasets/<owner>/<name>/commits/<revision>")(self._commits)
        app.get("/api/datasets/<name>", endpoint="no owner")(lambda name: _refuse(401, "RepoNotFound"))
        self.server = make_server("127.0.0.1", 0, app, threaded=True)
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()

    def _repository(self, owner, name, revision):
        is_allowed = (
            owner != "private" or flask.request.headers.get("Authorization") == f"Bearer {self.token}"
        )
        if not (is_allowed and (self.root / owner / name).is_dir()):
            _refuse(401, "RepoNotFound")
        if not (self.root / owner / name / revision).is_dir():
            _refuse(404, "RevisionNotFound")
        return self.root / owner / name / revision

    def _info(self, owner, name, revision):
        self._repository(owner, name, revision)
        return {"id": f"{owner}/{name}"}

    def _tree(self, owner, name, revision, path):
        repository = self._repository(owner, name, revision)
        if not (repository / path).is_dir():
            _refuse(404, "EntryNotFound")
        return [_entry(repository, child) for child in sorted((repository / path).iterdir())]

    def _paths_info(self, owner, name, revision):
        repository = self._repository(owner, name, revision)
        paths = [repository / path for path in flask.request.form.getlist("paths")]
        return [_entry(repository, path) for path in paths if path.exists()]

    def _commits(self, owner, name, revision):
        self._repository(owner, name, revision)
        return [
            {"id": "0" * 40, "authors": [], "date": "2025-01-01T00:00:00.000Z", "title": "", "message": ""}
        ]

    def _file(self, owner, name, revision, path):
        self.downloads.append(path)
        return flask.send_file(self._repository(owner, name, revision) / path)


def _entry(repository, path):
    data = path.read_bytes() if path.is_file() else b""
    return {
        "type": "file" if path.is_file() else "directory",
        "path": str(path.relative_to(repository)),
        "size": len(data),
        "oid": hashlib.sha1(data).hexdigest(),
    }


def _refuse(status, code):
    flask.abort(flask.Response("{}", status, {"X-Error-Code": code}, mimetype="application/json"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real huggingface_hub of this process goes to this server, and knows no token."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    from huggingface_hub import constants, file_download

    server = Hub(tmp_path / "hub")
    endpoint = f"http://127.0.0.1:{server.server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # older releases have a copy in the second
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    assert file_download.hf_hub_url("me/logs", "a.csv").startswith(endpoint)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield server
    server.server.shutdown()
