"""As much of a W&B server as its client needs to create, resume and fill a run. A deleted run's id is refused."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "hvd_rl", "entity": {"id": "e", "name": "me"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        if self.path.endswith("/file_stream"):
            history = json.loads(body).get("files", {}).get("wandb-history.jsonl", {})
            self.server.runs[self.path.split("/")[-2]] += map(json.loads, history.get("content", []))
            self.answer(200, {})
        elif self.path == "/graphql":
            request = json.loads(body)
            self.answer(*self.graphql(request["query"], request.get("variables") or {}))
        else:
            self.answer(404, {})

    def graphql(self, query, variables):
        run_id = variables.get("name")
        if "RunResumeStatus" in query:
            return 200, {"data": {"model": PROJECT | {"bucket": self.bucket(run_id)}}}
        if "upsertBucket" in query:
            if run_id in self.server.deleted:
                return 409, {"errors": [{"message": f"run {run_id} was previously created and deleted"}]}
            self.server.runs.setdefault(run_id, [])
            return 200, {"data": {"upsertBucket": {"bucket": self.bucket(run_id), "inserted": True}}}
        if "createRunFiles" in query:
            return 200, {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}}
        if "viewer" in query:
            return 200, {
                "data": {"viewer": {"id": "v", "entity": "me", "username": "me", "teams": {"edges": []}}}
            }
        return 200, {"data": {}}

    def bucket(self, run_id):
        if run_id not in self.server.runs:
            return None
        history = self.server.runs[run_id]
        return {
            "id": run_id,
            "name": run_id,
            "project": PROJECT,
            "config": "{}",
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": json.dumps(history[-1] if history else {}),
            "historyLineCount": len(history),
            "historyTail": json.dumps([json.dumps(line) for line in history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }

    def answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def wandb_server():
    """Yields the server, with its `url`, the history of its `runs` by id, and the ids that are `deleted`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.runs = {}
        server.deleted = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
