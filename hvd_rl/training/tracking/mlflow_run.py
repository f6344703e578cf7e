"""Tracks a run in MLflow. It uses a client of its own, so a program's active run is left alone."""

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from filelock import FileLock

from hvd_rl.config.settings import Config, TrackingSettings
from hvd_rl.training.tracking.mlflow_keys import MlflowKeys

if TYPE_CHECKING:
    from mlflow.entities import Run

_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class _Point(NamedTuple):
    key: str
    step: int
    value: float


class MlflowRun:
    """The MLflow run that a `Tracker` sends to. A resumed job continues it, and sends no point twice."""

    @staticmethod
    def turn_off_telemetry(tracking: TrackingSettings) -> None:
        """Does so unless the user has asked for it."""
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

    def __init__(self, config: Config, folder: Path, name: str) -> None:
        self._tracking = config.tracking
        self._folder = folder
        self._name = name
        self._step_metric = "env_steps" if config.online else "updates"
        self._sent_by_earlier_jobs: Counter[_Point] = Counter()
        self._metric_keys = MlflowKeys()

    def open(self, identifier: str | None, settings: dict[str, Any], remember: Callable[[str], None]) -> None:
        """Continues the run `identifier` if MLflow still has it, or else starts one. `remember` is told its id."""
        experiment_id = self._connect()
        run = self._find_run(identifier) if identifier else None
        if run is None:
            tags = {"hvd_rl.folder": str(self._folder)}
            run = self._client.create_run(experiment_id, run_name=self._name, tags=tags)
        self._id = run.info.run_id
        remember(self._id)
        self._client.update_run(self._id, status="RUNNING")
        for key in run.data.metrics:
            for metric in self._client.get_metric_history(self._id, key):
                self._sent_by_earlier_jobs[_Point(key, metric.step, metric.value)] += 1
        self._send_settings(run, settings)

    def _connect(self) -> str:
        """Creates the client, and returns the experiment's id. A folder as `tracking.uri` gets an SQLite store."""
        from mlflow import MlflowClient

        uri = self._tracking.uri
        artifacts_uri = None
        with contextlib.ExitStack() as locks:
            if uri and uri.startswith("/"):
                Path(uri).mkdir(parents=True, exist_ok=True)
                # A sweep's runs would all make the tables at once.
                locks.enter_context(FileLock(Path(uri, "mlflow.lock")))
                artifacts_uri = Path(uri, "artifacts").as_uri()
                uri = f"sqlite:///{uri}/mlflow.db"
            self._client = MlflowClient(uri)
            experiment = self._client.get_experiment_by_name(self._tracking.project)
            if experiment:
                return experiment.experiment_id
            return self._client.create_experiment(self._tracking.project, artifacts_uri)

    def _find_run(self, identifier: str) -> "Run | None":
        """Returns the run, or None if it does not exist or has been deleted."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(identifier)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _send_settings(self, run: "Run", settings: dict[str, Any]) -> None:
        """Sends the settings as parameters. Those cannot be changed, so a changed setting becomes the tag `now.KEY`."""
        from mlflow.entities import Param, RunTag

        params = []
        tags = []
        texts = {key: _setting_text(value) for key, value in MlflowKeys().renamed(settings).items()}
        for key, text in texts.items():
            if key not in run.data.params:
                params.append(Param(key, text))
            has_changed = key in run.data.params and run.data.params[key] != text
            if has_changed or f"now.{key}" in run.data.tags:
                tags.append(RunTag(f"now.{key}", text))
        self._client.log_batch(self._id, params=params, tags=tags)

    def send(self, lines: list[dict[str, float]], first: int) -> None:
        """Sends lines of `metrics.jsonl`, without the points that MLflow has from earlier jobs."""
        from mlflow.entities import Metric

        metrics = []
        # Each line gets a millisecond of its own, because MLflow merges equal points that have equal times.
        first_timestamp = round(time.time() * 1000) - len(lines)
        for timestamp, line in enumerate(lines, first_timestamp):
            for key, value in self._metric_keys.renamed(line).items():
                point = _Point(key, int(line[self._step_metric]), float(value))
                if self._sent_by_earlier_jobs[point]:
                    self._sent_by_earlier_jobs[point] -= 1
                else:
                    metrics.append(Metric(point.key, point.value, timestamp, point.step))
        self._client.log_batch(self._id, metrics, synchronous=True)

    def abandon(self) -> None:
        """Does nothing, because the client holds nothing open."""

    def finish(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])


def _setting_text(value: object) -> str:
    """Returns a setting as text. A default of 120 comes back from the run's config as 120.0, and must read the same."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value)
