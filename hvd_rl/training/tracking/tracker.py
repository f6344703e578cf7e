"""Sends `metrics.jsonl` to a tracker from a thread of its own, so that no failure or delay reaches training.

Neither tracker can take a number back, and a resumed run does the work after its checkpoint again. So a line
is sent only once a checkpoint covers it.
"""

import contextlib
import hashlib
import itertools
import json
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hvd_rl.atomic import write_json
from hvd_rl.config.comparing import experiment_settings
from hvd_rl.config.keys import flat_settings
from hvd_rl.config.secrets import masked
from hvd_rl.config.settings import Config
from hvd_rl.errors import import_extra
from hvd_rl.masking import scrubbed
from hvd_rl.training.tracking.mlflow_run import MlflowRun
from hvd_rl.training.tracking.wandb_run import WandbRun

TrackedRun = MlflowRun | WandbRun

FORMAT_VERSION = 1  # of tracking.json
_BACKENDS: dict[str, type[TrackedRun]] = {"mlflow": MlflowRun, "wandb": WandbRun}
_CLOSING_SECONDS = 60
_MAX_CAUSE_LENGTH = 300


class _Request(NamedTuple):
    """A message to the tracker's thread: either to publish lines, or to end the tracked run with a status."""

    lines: int | None = None
    final_status: str | None = None


class Tracker:
    """Keeps a run in MLflow or W&B up to date with a run folder. A failure is a warning, and is made up for later."""

    def __init__(self, config: Config, run: Path, warn: Callable[..., None]) -> None:
        """Raises InputError if the client is not installed. Nothing is written before `publish`."""
        self._config = config
        self._folder = run.absolute()
        self._warn = warn
        self._backend = backend = config.tracking.backend
        _BACKENDS[backend].turn_off_telemetry(config.tracking)
        import_extra(backend, backend, f"tracking.backend={backend}")
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._resumed = True
        self._closed = False
        # Only the thread uses these.
        self._tracked_run: TrackedRun | None = None
        self._sent_lines = 0

    def publish(self, lines: int | None) -> None:
        """Has the first `lines` of the file sent, since they are there to stay. None means all. It does not wait."""
        if self._thread is None:
            self._resumed = lines != 0
            self._thread = threading.Thread(target=self._serve, name="tracker", daemon=True)
            self._thread.start()
        self._requests.put(_Request(lines=lines))

    def close(self, status: str) -> None:
        """Ends the tracked run with this status, and waits a limited time for what is still to be sent."""
        if self._thread is None or self._closed:
            return
        self._closed = True
        deadline = time.monotonic() + _CLOSING_SECONDS
        self._requests.put(_Request(final_status=status))
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.2)
        if self._thread.is_alive():
            self._warn(
                f"{self._backend} has not answered in {_CLOSING_SECONDS} s. The same command sends the rest."
            )

    # The tracker's thread

    def _serve(self) -> None:
        published_lines = None
        request = self._requests.get()
        while request.final_status is None:
            published_lines = request.lines
            if self._requests.empty():  # otherwise the next request includes this one
                self._send_or_warn(published_lines, None)
            request = self._requests.get()
        self._send_or_warn(published_lines, request.final_status)

    def _send_or_warn(self, lines: int | None, final_status: str | None) -> None:
        try:
            self._send(lines, final_status)
        except Exception as error:
            if self._tracked_run:
                with contextlib.suppress(Exception):
                    self._tracked_run.abandon()
            self._tracked_run = None  # so that the next request opens it anew
            cause = " ".join(scrubbed(f"{type(error).__name__}: {error}").split())[:_MAX_CAUSE_LENGTH]
            if final_status:
                outlook = "The same command sends the rest"
            else:
                outlook = "Training goes on, and it is tried again later"
            self._warn(f"{self._backend} failed ({cause}). {outlook}.", once_for=outlook)

    def _send(self, lines: int | None, final_status: str | None) -> None:
        if self._tracked_run is None:
            self._tracked_run = _BACKENDS[self._backend](self._config, self._folder, self._run_name())
            self._open(self._tracked_run)
            self._sent_lines = 0
        with (self._folder / "metrics.jsonl").open("rb") as file:
            new_lines = [json.loads(line) for line in itertools.islice(file, self._sent_lines, lines)]
        self._tracked_run.send(new_lines, self._sent_lines)
        self._sent_lines += len(new_lines)
        if final_status:
            self._tracked_run.finish(final_status)

    def _run_name(self) -> str:
        """Returns the folder's name. A sweep's run is named only for its seed, so its parent's name comes first."""
        is_in_sweep = (self._folder / "launch.yaml").exists()
        return "/".join(self._folder.parts[-2:]) if is_in_sweep else self._folder.name

    def _open(self, tracked_run: TrackedRun) -> None:
        """Continues the tracked run that this folder has, or else begins one and notes its id.

        `tracking.json` holds an id for each destination, which is the config's `tracking` section.
        """
        config = masked(self._config)
        file = self._folder / "tracking.json"
        runs_by_destination = _read_tracked_runs(file)
        destination = json.dumps(config.tracking.model_dump())
        experiment = hashlib.sha256(json.dumps(experiment_settings(config)).encode()).hexdigest()[:16]
        stored = runs_by_destination.get(destination, {})
        # A folder without a checkpoint may be given to another experiment.
        is_same_run = self._resumed or stored.get("experiment") == experiment

        def remember(run_id: str) -> None:
            runs_by_destination[destination] = {"id": run_id, "experiment": experiment}
            write_json(file, {"format_version": FORMAT_VERSION, "runs": runs_by_destination})

        settings = {
            key: value for key, value in flat_settings(config).items() if not key.startswith("tracking.")
        }
        tracked_run.open(stored.get("id") if is_same_run else None, settings, remember)


def _read_tracked_runs(file: Path) -> dict[str, dict[str, str]]:
    try:
        return dict(json.loads(file.read_bytes())["runs"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
