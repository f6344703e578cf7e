"""One run of a sweep as a `train` process, which ends when the sweep does."""

import contextlib
import ctypes
import fcntl
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import BinaryIO

from hvd_rl.cluster.launcher import detect_launcher, environment_without_launcher
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.experiments.sweep_files import FAILURE
from hvd_rl.runs.config_file import SWEEP_MARK, write_sweep_config
from hvd_rl.runs.summary_file import reached_its_return, read_summary

LOG = "output.log"
_PR_SET_PDEATHSIG = 1
_TAIL_BYTES = 1 << 14
_MAX_CAUSE = 2000


def require_own_files(run: Path) -> None:
    """Before a sweep first writes to a folder, nothing there may have the name of one of its files."""
    settings = run / "launch.yaml"
    if not (settings.is_file() and settings.read_bytes().startswith(SWEEP_MARK.encode())):
        for file in (settings, run / FAILURE, run / LOG):
            if (
                file.exists()
                and file.stat().st_size
                and not (file.name == FAILURE and b'"format_version"' in file.read_bytes())
            ):
                raise InputError(f"{file}: no sweep wrote this, and one would. Choose another --run folder.")


def claim(run: Path) -> BinaryIO | None:
    """The run's log, locked; None while another sweep, or a run that one left stopping, has it.

    The lock passes to the run's processes with their standard output, and lasts until the last has ended.
    """
    run.mkdir(parents=True, exist_ok=True)
    log = (run / LOG).open("ab")
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.close()
        return None
    except OSError:
        pass  # some cluster file systems have no locks
    return log


class Attempt:
    def __init__(self, run: Path, config: Config, log: BinaryIO, ranks: int, gpus: list[str]) -> None:
        self._run, self._log_start = run, os.fstat(log.fileno()).st_size
        self._earlier_summary = self._summary_stamp()
        # A copy, so that editing the user's file cannot change the runs that are still waiting.
        settings = run.absolute() / "launch.yaml"
        write_sweep_config(settings, config)
        (run / FAILURE).unlink(missing_ok=True)
        python = [sys.executable, "-P", "-m"]
        horovodrun = [*python, "horovod.runner.launch", "--gloo", "-np", str(ranks)] if ranks > 1 else []
        environment = environment_without_launcher() if detect_launcher() else dict(os.environ)
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        prctl, sweep = ctypes.CDLL(None).prctl, os.getpid()

        def stop_with_the_sweep() -> None:
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
            if os.getppid() != sweep:
                os._exit(1)

        self._process = subprocess.Popen(
            [*horovodrun, *python, "hvd_rl", "train", str(settings), "--run", str(run.absolute())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches only the sweep, which then stops its runs in order
            preexec_fn=stop_with_the_sweep,
        )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def ask_to_stop(self) -> None:
        """By file, since horovodrun gives ranks only seconds after a signal. A starting job removes the file."""
        with contextlib.suppress(OSError):
            (self._run / "STOP").touch()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def outcome(self, *, stopping: bool) -> tuple[str, str]:
        """Status and cause. horovodrun hides the exit status, so a new summary counts for more."""
        with contextlib.suppress(OSError):
            (self._run / "STOP").unlink(missing_ok=True)
        summary, status = read_summary(self._run), self._process.returncode
        if summary and (status == 0 or self._summary_stamp() != self._earlier_summary):
            return "finished" if reached_its_return(summary) else summary["status"], summary.get("error", "")
        if stopping:
            return "stopped", ""
        if status < 0:
            hint = " The host may have run out of memory: lower --parallel." * (status == -signal.SIGKILL)
            return "failed", f"Ended by signal {-status} ({signal.strsignal(-status)}).{hint}"
        return "failed", self._last_error() or f"Ended with status {status}."

    def _summary_stamp(self) -> tuple[int, int] | None:
        try:
            facts = (self._run / "summary.json").stat()
        except OSError:
            return None
        return facts.st_ino, facts.st_mtime_ns

    def _last_error(self) -> str:
        with contextlib.suppress(OSError), (self._run / LOG).open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = re.sub(r"(?m)^\[\d+\]<std(?:out|err)>:", "", log.read().decode(errors="replace"))
            errors = re.findall(r"(?m)^error: (.*(?:\n {7}.*)*)", text) or text.strip().splitlines()
            return errors[-1].replace("\n" + " " * 7, "\n")[:_MAX_CAUSE] if errors else ""
        return ""
