"""Sends `metrics.jsonl` to a tracker from a thread of its own, so that no failure or delay reaches training.

Neither tracker can take a number back, and a resumed run does the work after its checkpoint again. So a line
is sent only once a checkpoint covers it.
"""

import contextlib
import hashlib
import itertools
import json
import os
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hvd_rl.atomic import write_json
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.config.keys import flat_settings
from hvd_rl.config.settings import Config
from hvd_rl.errors import import_extra
from hvd_rl.training.tracking.mlflow_run import MlflowRun
from hvd_rl.training.tracking.wandb_run import WandbRun

FORMAT_VERSION = 1
_RUNS: dict[str, type[MlflowRun | WandbRun]] = {"mlflow": MlflowRun, "wandb": WandbRun}
_CLOSING_SECONDS = 60
_MAX_CAUSE = 300


class Tracker:
    def __init__(self, config: Config, run: Path, warn: Callable[..., None]) -> None:
        """Raises InputError if the client is not installed. Nothing is written before `publish`."""
        self._config, self._folder, self._warn = config, run.absolute(), warn
        self._backend = backend = config.tracking.backend
        for name, value in _RUNS[backend].ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import_extra(backend, backend, f"tracking.backend={backend}")
        self._requests: queue.SimpleQueue[tuple[int | None, str | None]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._tracked: MlflowRun | WandbRun | None = None
        self._sent, self._resumed, self._closed = 0, True, False

    def publish(self, lines: int | None) -> None:
        """The first `lines` of the file are there to stay; None means all."""
        if self._thread is None:
            self._resumed = lines != 0
            self._thread = threading.Thread(target=self._serve, name="tracker", daemon=True)
            self._thread.start()
        self._requests.put((lines, None))

    def close(self, status: str) -> None:
        if self._thread is None or self._closed:
            return
        self._closed, deadline = True, time.monotonic() + _CLOSING_SECONDS
        self._requests.put((None, status))
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.2)
        if self._thread.is_alive():
            self._warn(
                f"{self._backend} has not answered in {_CLOSING_SECONDS} s. The same command sends the rest."
            )

    def _serve(self) -> None:
        lines, status = None, None
        while status is None:
            wanted, status = self._requests.get()
            lines = lines if status else wanted
            if status is None and not self._requests.empty():
                continue  # the next request includes this one
            try:
                self._send(lines, status)
            except Exception as error:
                with contextlib.suppress(Exception):
                    self._tracked.abandon() if self._tracked else None
                self._tracked, cause = None, " ".join(f"{type(error).__name__}: {error}".split())
                then = (
                    "The same command sends the rest"
                    if status
                    else "Training goes on, and it is tried again later"
                )
                self._warn(f"{self._backend} failed ({cause[:_MAX_CAUSE]}). {then}.", once_for=then)

    def _send(self, lines: int | None, status: str | None) -> None:
        if self._tracked is None:
            self._tracked, self._sent = self._open(), 0
        with (self._folder / "metrics.jsonl").open("rb") as file:
            new = [json.loads(line) for line in itertools.islice(file, self._sent, lines)]
        self._tracked.send(new, self._sent)
        self._sent += len(new)
        if status:
            self._tracked.finish(status)

    def _open(self) -> MlflowRun | WandbRun:
        config, file = self._config, self._folder / "tracking.json"
        experiment = hashlib.sha256(json.dumps(experiment_settings(config)).encode()).hexdigest()[:16]
        place, known = json.dumps(config.tracking.model_dump()), dict[str, Any]()
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            known = dict(json.loads(file.read_bytes())["runs"])
        earlier = known.get(place, {})
        # A folder without a checkpoint may be given to another experiment.
        same = self._resumed or earlier.get("experiment") == experiment

        def remember(identifier: str) -> None:
            known[place] = {"id": identifier, "experiment": experiment}
            write_json(file, {"format_version": FORMAT_VERSION, "runs": known})

        settings = {
            key: value for key, value in flat_settings(config).items() if not key.startswith("tracking.")
        }
        in_sweep = (self._folder / "launch.yaml").exists()
        name = "/".join(self._folder.parts[-1 - in_sweep :])
        self._tracked = tracked = _RUNS[self._backend](config, self._folder, name)
        tracked.open(earlier.get("id") if same else None, settings, remember)
        return tracked
