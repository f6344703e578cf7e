"""One attempt at a run of a sweep: a `train` process, which ends when the sweep does."""

import contextlib
import ctypes
import fcntl
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hvd_rl.cluster.launcher import detect_launcher, environment_without_launcher
from hvd_rl.config.secrets import secret_variables
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.experiments.sweep_files import FAILURE_FILE
from hvd_rl.runs.config_file import SWEEP_MARK, write_sweep_config
from hvd_rl.runs.summary_file import reached_its_return, read_summary

LOG_FILE = "output.log"
_CONFIG_FILE = "launch.yaml"
_PR_SET_PDEATHSIG = 1  # from <sys/prctl.h>
_LOG_TAIL_BYTES = 1 << 14
_MAX_CAUSE_LENGTH = 2000
_HOROVODRUN_PREFIX = re.compile(r"(?m)^\[\d+\]<std(?:out|err)>:")
_ERROR_INDENT = " " * len("error: ")
_ERROR_MESSAGE = re.compile(rf"(?m)^error: (.*(?:\n{_ERROR_INDENT}.*)*)")


class Outcome(NamedTuple):
    """How an attempt ended."""

    status: str  # finished, stopped or failed
    cause: str = ""


def require_own_files(run: Path) -> None:
    """Raises InputError if the sweep would overwrite a file in this folder that no sweep wrote."""
    config_file = run / _CONFIG_FILE
    if config_file.is_file() and config_file.read_bytes().startswith(SWEEP_MARK.encode()):
        return
    for file in (config_file, run / FAILURE_FILE, run / LOG_FILE):
        if not file.exists() or file.stat().st_size == 0:
            continue
        if file.name == FAILURE_FILE and b'"format_version"' in file.read_bytes():
            continue  # a sweep's note on a run that it could not start
        raise InputError(f"{file}: no sweep wrote this, and one would. Choose another --run folder.")


def claim(run: Path) -> BinaryIO | None:
    """Returns the run's log, locked. Returns None while another sweep, or a run that outlived one, has it.

    The lock is an `flock` on the log itself. So it passes to the run's processes with their standard output, and
    lasts until the last of them has ended, which a lock file would not.
    """
    run.mkdir(parents=True, exist_ok=True)
    log = (run / LOG_FILE).open("ab")
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.close()
        return None
    except OSError:
        pass  # some cluster file systems have no locks
    return log


class Attempt:
    """Starts training the run, with its output going to the `log` that `claim` returned."""

    def __init__(self, run: Path, config: Config, log: BinaryIO, ranks: int, gpus: list[str]) -> None:
        self._run = run
        self._log_start = os.fstat(log.fileno()).st_size
        self._earlier_summary_stamp = self._summary_stamp()
        # A copy, so that editing the user's file cannot change the runs that are still waiting.
        write_sweep_config(run.absolute() / _CONFIG_FILE, config)
        (run / FAILURE_FILE).unlink(missing_ok=True)
        self._process = subprocess.Popen(
            _train_command(run.absolute(), ranks),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_environment(gpus) | secret_variables(config),
            start_new_session=True,  # Ctrl-C reaches only the sweep, which then stops its runs in order
            preexec_fn=_stop_with_this_process(),
        )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def ask_to_stop(self) -> None:
        """Asks for a checkpoint and a stop. Call it until the run ends, as a job that is starting removes the file.

        It asks by the STOP file, because horovodrun gives its ranks only seconds after a signal.
        """
        with contextlib.suppress(OSError):
            (self._run / "STOP").touch()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def finish(self, *, stopping: bool) -> Outcome:
        """Removes the STOP file once the process has ended, and returns how it ended.

        horovodrun hides the ranks' exit status, so a new summary counts for more than that.
        """
        with contextlib.suppress(OSError):
            (self._run / "STOP").unlink(missing_ok=True)
        summary = read_summary(self._run)
        exit_status = self._process.returncode
        if summary and (exit_status == 0 or self._summary_stamp() != self._earlier_summary_stamp):
            status = "finished" if reached_its_return(summary) else summary["status"]
            return Outcome(status, summary.get("error", ""))
        if stopping:
            return Outcome("stopped")
        if exit_status < 0:
            return Outcome("failed", _describe_signal(-exit_status))
        return Outcome("failed", self._last_error() or f"Ended with status {exit_status}.")

    def _summary_stamp(self) -> tuple[int, int] | None:
        """Returns a value that changes whenever the summary is written."""
        try:
            stat = (self._run / "summary.json").stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns

    def _last_error(self) -> str:
        """Returns the last error message in this attempt's output, or else its last line."""
        try:
            with (self._run / LOG_FILE).open("rb") as log:
                size = log.seek(0, os.SEEK_END)
                log.seek(max(self._log_start, size - _LOG_TAIL_BYTES))
                output = _HOROVODRUN_PREFIX.sub("", log.read().decode(errors="replace"))
        except OSError:
            return ""
        messages = _ERROR_MESSAGE.findall(output) or output.strip().splitlines()
        if not messages:
            return ""
        return messages[-1].replace(f"\n{_ERROR_INDENT}", "\n")[:_MAX_CAUSE_LENGTH]


def _train_command(run: Path, ranks: int) -> list[str]:
    python = [sys.executable, "-P", "-m"]
    train = [*python, "hvd_rl", "train", str(run / _CONFIG_FILE), "--run", str(run)]
    if ranks == 1:
        return train
    return [*python, "horovod.runner.launch", "--gloo", "-np", str(ranks), *train]


def _environment(gpus: list[str]) -> dict[str, str]:
    """Returns the run's variables. It must not take itself for a rank of whatever launched the sweep."""
    environment = environment_without_launcher() if detect_launcher() else dict(os.environ)
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment


def _stop_with_this_process() -> Callable[[], None]:
    """Returns a function for a forked child to call, after which it gets SIGTERM when this process dies."""
    prctl = ctypes.CDLL(None).prctl
    parent_pid = os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
        if os.getppid() != parent_pid:  # it died before the line above
            os._exit(1)

    return in_child


def _describe_signal(number: int) -> str:
    cause = f"Ended by signal {number} ({signal.strsignal(number)})."
    if number == signal.SIGKILL:
        cause += " The host may have run out of memory: lower --parallel."
    return cause
