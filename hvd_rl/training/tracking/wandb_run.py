"""Tracks a run in Weights & Biases. Its step is the number of the line in `metrics.jsonl`."""

import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from hvd_rl.config.settings import Config, TrackingSettings

_NO_SUCH_RUN = "has not been initialized"  # in the client's error
# The client would add the command line, the script, git's remote and changes, and SageMaker's hyperparameters.
# Any of them may hold a secret.
_NOTHING_BUT_OURS: dict[str, Any] = {
    "x_disable_meta": True,
    "save_code": False,
    "disable_git": True,
    "sagemaker_disable": True,
}


class WandbRun:
    """The W&B run that a `Tracker` sends to. A resumed job continues it, and sends no line twice."""

    @staticmethod
    def turn_off_telemetry(tracking: TrackingSettings) -> None:
        """Does so unless the user has asked for it. Offline it always does: telemetry ignores a run's mode."""
        if tracking.uri == "offline" or "WANDB_ERROR_REPORTING" not in os.environ:
            os.environ["WANDB_ERROR_REPORTING"] = "false"

    def __init__(self, config: Config, folder: Path, name: str) -> None:
        self._tracking = config.tracking
        self._folder = folder
        self._name = name
        self._step_metric = "env_steps" if config.online else "updates"
        self._run: Any = None
        self._lines_sent_earlier = 0

    def open(self, identifier: str | None, settings: dict[str, Any], remember: Callable[[str], None]) -> None:
        """Continues the run `identifier` if W&B still has it, or else starts one. `remember` is told its id."""
        import wandb

        is_offline = self._tracking.uri == "offline"
        if identifier and not is_offline:
            try:
                # With "allow", the client would try to create a deleted run again, until it timed out.
                self._run = self._init(identifier, settings, resume="must")
            except wandb.errors.UsageError as error:
                if _NO_SUCH_RUN not in str(error):
                    raise
                identifier = None
        if self._run is None:
            identifier = identifier or uuid.uuid4().hex[:12]
            remember(identifier)
            self._run = self._init(identifier, settings, resume=None)
        self._run.define_metric("*", step_metric=self._step_metric)
        # A server says how many lines it has. Offline nobody does, so each job writes all of them anew.
        self._lines_sent_earlier = self._run.step

    def _init(self, identifier: str, settings: dict[str, Any], resume: Literal["must"] | None) -> Any:
        import wandb

        destination: dict[str, Any] = {}
        if self._tracking.uri == "offline":
            destination["mode"] = "offline"
        elif self._tracking.uri:
            destination["base_url"] = self._tracking.uri
        return wandb.init(
            project=self._tracking.project,
            name=self._name,
            id=identifier,
            dir=self._folder,
            config=settings,
            allow_val_change=True,
            resume=resume,
            reinit="create_new",  # a program's own run is left alone
            settings=wandb.Settings(console="off", quiet=True, **_NOTHING_BUT_OURS, **destination),
        )

    def send(self, lines: list[dict[str, float]], first: int) -> None:
        """Sends lines of `metrics.jsonl`, of which the first has the number `first`."""
        for number, line in enumerate(lines, first):
            if number >= self._lines_sent_earlier:
                self._run.log(line, step=number, commit=True)

    def abandon(self) -> None:
        """Closes the run after a failure, because its id cannot be opened again while it is in use."""
        if self._run:
            self._run.finish()

    def finish(self, status: str) -> None:
        """Ends the run. Offline, it removes the folders of earlier jobs, since this job's holds all their lines."""
        job_folder = Path(self._run.dir).parent
        is_offline = self._run.offline
        identifier = self._run.id
        self._run.summary["status"] = status
        self._run.finish(exit_code=1 if status == "failed" else 0)
        if is_offline:
            for folder in job_folder.parent.glob(f"offline-run-*-{identifier}"):
                if folder != job_folder:
                    shutil.rmtree(folder)
