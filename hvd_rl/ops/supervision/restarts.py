"""Starts a command again after a lost rank or host, and on more hosts when there are more.

Recovery is a restart from the last checkpoint. Horovod's elastic mode would unpickle what the network sends.
"""

import contextlib
import enum
import time
from collections.abc import Sequence

from hvd_rl.console import Console, count_text
from hvd_rl.errors import STOPPED_STATUS, InputError
from hvd_rl.ops.supervision.attempt import Attempt, Signals
from hvd_rl.ops.supervision.job_output import JobOutput, Position
from hvd_rl.ops.supervision.live_hosts import Hosts, HostsCommand, in_earlier_order
from hvd_rl.runs.checkpoints import manifests
from hvd_rl.runs.rank_marks import JOB_FOLDER

_PLACEHOLDERS = ("{hosts}", "{ranks}")
_TICK_SECONDS = 0.05
_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 60
_MAX_FRUITLESS_RESTARTS = 3
# A cloud may go on listing a dead host, and a rank that was cut off may go on holding its folder. So many restarts
# that fail before they train take about two minutes.
_MAX_FRUITLESS_RESTARTS_WHILE_HOSTS_SETTLE = 7


class _Intervention(enum.Enum):
    GROWING = enum.auto()
    SHRINKING = enum.auto()


def supervise(command: Sequence[str], restarts: int = 0, hosts_command: str | None = None) -> int:
    """Runs the command, and returns the status to exit with."""
    placeholders = [name for name in _PLACEHOLDERS if any(name in word for word in command)]
    if hosts_command is not None and not placeholders:
        raise InputError(
            "--hosts-command: the command has neither {hosts} nor {ranks}. Write it as in: "
            "horovodrun -np {ranks} -H {hosts} hvd-rl train ..."
        )
    if hosts_command is not None:
        with contextlib.closing(HostsCommand(hosts_command)) as live_hosts:
            return _Supervisor(command, restarts, live_hosts).run()
    if restarts and placeholders:
        raise InputError(f"The command has {placeholders[0]}, which only --hosts-command can fill.")
    if restarts:
        return _Supervisor(command, restarts, None).run()
    attempt = Attempt(command, Signals())
    while (status := attempt.poll()) is None:
        pass
    return status


class _Supervisor:
    def __init__(self, command: Sequence[str], restarts: int, live_hosts: HostsCommand | None) -> None:
        self._command = command
        self._restarts = restarts
        self._live_hosts = live_hosts
        self._signals = Signals()
        self._console = Console()
        self._hosts: Hosts = {}  # of the latest attempt
        self._restarts_used = 0
        self._fruitless_restarts = 0
        self._positions: set[Position] = set()  # at which the runs have been seen
        self._most_ranks: int | None = None  # set once a larger job has been refused
        self._ranks_before_growing: int | None = None  # if the latest attempt is the larger one
        self._intervention: _Intervention | None = None  # in the latest attempt
        self._wrote_stop_file = False

    def run(self) -> int:
        while True:
            self._choose_hosts()
            if self._signals.any:
                return STOPPED_STATUS
            with contextlib.closing(JobOutput()) as output:
                status = self._follow_attempt(output)
            if (final_status := self._final_status(status, output)) is not None:
                return final_status
            self._attempt.kill_leftovers()
            if self._pause_is_cut_short(output):
                return STOPPED_STATUS

    def _say(self, text: str) -> None:
        self._console.say(f"supervise: {text}")

    # Hosts

    def _choose_hosts(self) -> None:
        """Asks anew, and waits until there are hosts. Only the very first answer has to be a good one."""
        if self._live_hosts is None:
            return
        self._live_hosts.hurry()
        while not self._signals.any:
            hosts = self._poll_hosts() if self._hosts else self._live_hosts.poll()
            if hosts:
                self._hosts = self._usable(hosts)
                self._say(
                    f"starting {count_text(_ranks(self._hosts), 'rank')} on {_as_argument(self._hosts)}"
                )
                return
            if hosts is not None:
                self._console.warn("--hosts-command lists no host. Waiting for one.")
            time.sleep(_TICK_SECONDS)

    def _poll_hosts(self) -> Hosts | None:
        try:
            return self._live_hosts.poll() if self._live_hosts else None
        except InputError as error:
            self._console.warn(f"{error} It will be asked again.")
            return None

    def _usable(self, hosts: Hosts) -> Hosts:
        usable: Hosts = {}
        for name, slots in in_earlier_order(hosts, self._hosts).items():
            room = slots if self._most_ranks is None else self._most_ranks - _ranks(usable)
            if room > 0:
                usable[name] = min(slots, room)
        return usable

    # An attempt

    def _follow_attempt(self, output: JobOutput) -> int:
        words = list(self._command)
        if self._live_hosts:
            words = [word.replace("{hosts}", _as_argument(self._hosts)) for word in words]
            words = [word.replace("{ranks}", str(_ranks(self._hosts))) for word in words]
        self._intervention = None
        self._wrote_stop_file = False
        self._attempt = Attempt(words, self._signals, stderr=output.writing_end)
        while (status := self._attempt.poll(self._live_hosts.process if self._live_hosts else None)) is None:
            hosts = self._poll_hosts()
            if hosts and self._intervention is not _Intervention.SHRINKING and not self._signals.any:
                self._adapt_to(hosts, output)
        return status

    def _adapt_to(self, hosts: Hosts, output: JobOutput) -> None:
        lost = [name for name in self._hosts if name not in hosts]
        if lost and self._restarts_used < self._restarts:
            # Its peers would wait for all of cluster.timeout_seconds. If it is in fact alive, they get a checkpoint.
            self._say(f"{', '.join(lost)} left the list of hosts, so the job is stopped")
            self._intervention = _Intervention.SHRINKING
            self._attempt.end_soon()
        elif not self._intervention and output.run and _ranks(self._usable(hosts)) > _ranks(self._hosts):
            if self._attempt.stop_ranks() or self._write_stop_file(output):
                self._say("there are more hosts, so the job stops at a checkpoint and starts larger")
                self._intervention = _Intervention.GROWING
            else:
                self._console.warn(
                    f"There are more hosts, but the job cannot be asked to stop from here. Run supervise on a host "
                    f"that has a rank, or that sees {output.run}."
                )

    def _write_stop_file(self, output: JobOutput) -> bool:
        """Returns whether it could. A file that is already there is the user's."""
        assert output.run is not None
        if (output.run / JOB_FOLDER).is_dir():
            with contextlib.suppress(OSError):
                (output.run / "STOP").touch(exist_ok=False)
                self._wrote_stop_file = True
        return self._wrote_stop_file

    # After an attempt

    def _final_status(self, status: int, output: JobOutput) -> int | None:
        """Returns the status to exit with, or None if the command is to start again."""
        cause = output.stop_cause
        # A rank that alone gets SIGTERM is on a host that is being taken away.
        is_our_stop = cause == "SIGTERM" or (cause == "a STOP file" and self._wrote_stop_file)
        if self._signals.any or (status == 0 and not is_our_stop):
            return status
        if cause and not is_our_stop:
            self._say(f"no restart, since the job was stopped by {cause}")
            return STOPPED_STATUS

        ranks_before_growing = self._ranks_before_growing
        self._ranks_before_growing = None
        is_busy = output.found_folder_in_use and bool(self._positions)
        if InputError.exit_status in (status, output.status_of_rank) and not is_busy:
            if ranks_before_growing is None:
                self._say("no restart, since the input is wrong")
                return InputError.exit_status
            self._say(
                f"the larger job was refused, so it stays at {count_text(ranks_before_growing, 'rank')}"
            )
            self._most_ranks = ranks_before_growing
            return None

        has_progressed = self._note_progress(output)
        if self._intervention is _Intervention.GROWING and is_our_stop:
            self._ranks_before_growing = _ranks(self._hosts)
            self._fruitless_restarts = 0
            return None
        self._fruitless_restarts = (
            0 if has_progressed or not self._restarts_used else self._fruitless_restarts + 1
        )
        hosts_may_settle = is_busy or (self._live_hosts is not None and output.run is None)
        most_fruitless = (
            _MAX_FRUITLESS_RESTARTS_WHILE_HOSTS_SETTLE if hosts_may_settle else _MAX_FRUITLESS_RESTARTS
        )
        if self._restarts_used >= self._restarts:
            self._say(f"giving up, since --restarts is {self._restarts}")
        elif self._fruitless_restarts >= most_fruitless:
            self._say(
                f"giving up, since {self._fruitless_restarts} restarts in a row have reached no new checkpoint"
            )
        else:
            self._restarts_used += 1
            self._say(f"restart {self._restarts_used} of {self._restarts}, in {self._pause_seconds()} s")
            return None
        return STOPPED_STATUS if cause else status

    def _note_progress(self, output: JobOutput) -> bool:
        """Returns whether a run stands somewhere new. Without its folder, that shows only at the next start."""
        positions = set(output.starts)
        if output.run and (manifest := manifests.newest(output.run / "checkpoints")):
            positions.add(Position(output.run, manifest.progress.env_steps, manifest.progress.updates))
        has_progressed = not positions <= self._positions
        self._positions |= positions
        return has_progressed

    def _pause_seconds(self) -> int:
        return min(_FIRST_PAUSE_SECONDS * 2**self._fruitless_restarts, _LONGEST_PAUSE_SECONDS)

    def _pause_is_cut_short(self, output: JobOutput) -> bool:
        """Waits before the next attempt. Returns whether the user has asked for a stop, which no job has heeded."""
        stop_file = output.run / "STOP" if output.run else None
        if stop_file and self._wrote_stop_file:
            stop_file.unlink(missing_ok=True)
        deadline = time.monotonic() + (0 if self._ranks_before_growing else self._pause_seconds())
        while not self._signals.any and not (stop_file and stop_file.exists()):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_TICK_SECONDS)
        return True


def _ranks(hosts: Hosts) -> int:
    return sum(hosts.values())


def _as_argument(hosts: Hosts) -> str:
    """Returns the hosts as `horovodrun -H` and `mpirun -H` take them."""
    return ",".join(f"{name}:{slots}" for name, slots in hosts.items())
