"""Asks the user's command which hosts are alive, now and then, without ever making the supervisor wait."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time

from hvd_rl.errors import InputError

Hosts = dict[str, int]  # slots by name, in order

_PERIOD_SECONDS = 5
_TIMEOUT_SECONDS = 60
_MAX_BYTES = 1 << 20
# Names end up in a command line, and perhaps in a shell's, so they may hold nothing that either would obey.
_LINE = re.compile(r"(?P<name>\w[\w.@-]*)(?:\s*(?::|\sslots\s*=)\s*(?P<slots>\d{1,6}))?", re.ASCII)


def parse_hosts(text: str) -> Hosts:
    """Returns the hosts in lines of `name:slots`. A bare name has one slot, and `#` begins a comment."""
    hosts: Hosts = {}
    for number, line in enumerate(text.splitlines(), 1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        match = _LINE.fullmatch(entry)
        if not match:
            raise InputError(
                f"--hosts-command: line {number}: {entry[:60]!r} should be name:slots, as in alpha:4."
            )
        name = match["name"]
        slots = int(match["slots"] or 1)
        if hosts.setdefault(name, slots) != slots:
            raise InputError(
                f"--hosts-command: line {number}: {name} has {slots} slots here, and {hosts[name]} above."
            )
    return {name: slots for name, slots in hosts.items() if slots}


def in_earlier_order(hosts: Hosts, earlier: Hosts) -> Hosts:
    """Returns the hosts with the new ones last. A host that keeps its ranks' numbers keeps its part of the replay."""
    return {name: hosts[name] for name in {**earlier, **hosts} if name in hosts}


class HostsCommand:
    """Runs the command in the background, one at a time. The caller has to `poll`."""

    def __init__(self, command: str) -> None:
        self._command = command
        self.process: subprocess.Popen | None = None
        self._started_at = -float(_PERIOD_SECONDS)

    def hurry(self) -> None:
        """Makes the next answer one that is asked for from now on."""
        self.close()
        self._started_at = time.monotonic() - _PERIOD_SECONDS

    def poll(self) -> Hosts | None:
        """Returns the hosts if an answer has just come. Raises InputError if that is no list of hosts."""
        waited = time.monotonic() - self._started_at
        if self.process is None:
            if waited >= _PERIOD_SECONDS:
                self._start()
            return None
        status = self.process.poll()
        if status is None and waited < _TIMEOUT_SECONDS and self._output.tell() <= _MAX_BYTES:
            return None
        self._output.seek(0)
        output = self._output.read(_MAX_BYTES + 1)
        self.close()
        if len(output) > _MAX_BYTES:
            raise InputError(f"--hosts-command: it printed more than {_MAX_BYTES:,} bytes.")
        if status is None:
            raise InputError(f"--hosts-command: it did not end within {_TIMEOUT_SECONDS} seconds.")
        if status:
            raise InputError(f"--hosts-command: it ended with the status {status}.")
        return parse_hosts(output.decode("utf-8-sig", errors="replace"))

    def _start(self) -> None:
        self._started_at = time.monotonic()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self.process = subprocess.Popen(
            self._command, shell=True, stdin=subprocess.DEVNULL, stdout=self._output, start_new_session=True
        )

    def close(self) -> None:
        if self.process is None:
            return
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self._output.close()
        self.process = None
