"""A rank's handle on one actor process: starting it, hearing from it, and finding out how it ended."""

import contextlib
import dataclasses
import json
import os
import re
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

from hvd_rl.actors import channel
from hvd_rl.cluster.launcher import environment_without_launcher
from hvd_rl.config.settings import ActorSettings
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError, JobError
from hvd_rl.user_code import own_search_path

# Loads this package by its path alone. With `actors.python`, putting our site-packages on the path would
# bring in the very versions that the other virtualenv is there to avoid. Any Python can parse this text,
# and an unfit one leaves the reason in the crash file.
_UNFIT = "unfit: "
_BOOTSTRAP = f"""# hvd_rl actor
import os, sys
def refuse(reason):
    os.write(int(sys.argv[3]), ("{_UNFIT}" + reason).encode())
    sys.exit(1)
package_file, search_path = sys.argv.pop(), sys.argv.pop()
sys.path[:] = [folder for folder in sys.path + search_path.splitlines() if folder]
if sys.version_info < (3, 10):
    refuse("is Python %d.%d, and actors need 3.10 or newer." % sys.version_info[:2])
try:
    import numpy, gymnasium
except Exception as error:
    refuse("cannot import NumPy and Gymnasium (%s). Install both in its virtualenv." % error)
if gymnasium.__version__.startswith("0."):
    refuse("has Gymnasium %s, and actors need 1.0 or newer." % gymnasium.__version__)
import importlib.util
spec = importlib.util.spec_from_file_location("hvd_rl", package_file)
sys.modules["hvd_rl"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from hvd_rl.actors.process import main
main()
"""
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_OWN_FRAME = re.compile(r'hvd_rl/(actors|envs)/|/threading\.py"|"<string>"')
_START_UP_FACTOR = 5
_LONGEST_POLL_SECONDS = 2_000_000  # poll counts milliseconds in 31 bits
_ALIVE_SHARE = 0.1  # of the timeout, between an actor's signs of life


class ActorFailedError(Exception):
    """The actor raised, crashed or hung. Another may do better."""

    def at_start(self, recipe: EnvRecipe, settings: ActorSettings) -> InputError:
        """An env that never got as far as its first reset is not worth a restart."""
        where = f" under actors.python ({settings.python})" if settings.python else ""
        return InputError(f"{recipe.key}: while starting {recipe.name}{where}, its actor {self}")


class Inheritance:
    """What actors get from this process, as it was when their envs were asked for.

    They may start later, and while TensorFlow's import has standard error turned aside.
    """

    def __init__(self, recipe: EnvRecipe, settings: ActorSettings) -> None:
        self.recipe, self.settings = recipe, settings
        # A script's own folder is on its path, and `module:callable` has to find the same modules there.
        self.search_path = "" if settings.python else "\n".join(own_search_path())
        self.environment = _ONE_THREAD | environment_without_launcher() | {"CUDA_VISIBLE_DEVICES": ""}
        self.stderr = os.dup(2)
        weakref.finalize(self, os.close, self.stderr)


class Actor:
    """With `probe_seconds`, its description is followed by what it saw in playing its env for that long.

    A `scout` first says whether it has a vector env. If not, it holds only the first of `ids`.
    """

    def __init__(
        self,
        inheritance: Inheritance,
        ids: range,
        seed: int,
        *,
        probe_seconds: float = 0,
        scout: bool = False,
    ) -> None:
        recipe, settings = inheritance.recipe, inheritance.settings
        self.warnings: list[str] = []  # all that it has said of its envs so far
        self._timeout = settings.timeout_seconds
        self._patience = self._timeout * _START_UP_FACTOR
        self._heard = time.monotonic()
        ours, theirs = socket.socketpair()
        self.link = channel.Channel(ours, self._patience)
        lifeline, self._lifeline = os.pipe()
        self._crash_file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `kill`)
        descriptors = [theirs.fileno(), lifeline, self._crash_file.fileno()]
        package = str(Path(__file__).resolve().parent.parent / "__init__.py")
        self._python = python = settings.python or sys.executable
        try:
            self._process = subprocess.Popen(
                [python, "-c", _BOOTSTRAP, *map(str, descriptors), inheritance.search_path, package],
                stdin=subprocess.DEVNULL,
                stdout=inheritance.stderr,  # standard output may be a command's JSON
                stderr=inheritance.stderr,
                pass_fds=descriptors,
                start_new_session=True,
                env=inheritance.environment,
            )
        except OSError as error:
            self._release()
            inside = Path(python, "bin", "python")
            hint = f" Name the interpreter: {inside}" if os.access(inside, os.X_OK) else ""
            reason = "it is a folder" if os.path.isdir(python) else error.strerror  # noqa: PTH112 (never raises)
            raise InputError(f"actors.python: cannot start {python}: {reason}.{hint}") from None
        finally:
            theirs.close()
            os.close(lifeline)
        start = {"recipe": dataclasses.asdict(recipe), "ids": list(ids), "seed": seed, "probe": probe_seconds}
        with contextlib.suppress(OSError):  # `receive` finds out why
            self.link.send_json(start | {"scout": scout, "alive_seconds": self._timeout * _ALIVE_SHARE})

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def deadline(self) -> float:
        return self._heard + self._patience

    def send(self, orders: bytes) -> None:
        self._heard = time.monotonic()
        with contextlib.suppress(OSError):  # `receive` finds out why
            self.link.send(channel.ARRAY, orders)

    def receive(self) -> Any:
        """Its rows as bytes, its description as a dict, or None for a sign of life or a warning."""
        try:
            kind, payload = self.link.receive()
        except (EOFError, OSError):
            raise ActorFailedError(self._how_it_died()) from None
        self._heard = time.monotonic()
        if kind == channel.ARRAY:
            self._patience = self._timeout * (1 + _ALIVE_SHARE)
            return payload
        if kind == channel.ALIVE:
            return None
        message = json.loads(payload)
        if "fatal" in message:
            raise (InputError if message["input"] else JobError)(message["fatal"])
        if "raised" in message:
            raise ActorFailedError(f"raised:\n{message['raised'].rstrip()}")
        self.warnings += [message.pop("warning")] if "warning" in message else message.pop("warnings", [])
        return message or None

    def hear(self, *, starting: bool) -> dict[str, Any]:
        """Waits for its next JSON message. For a lone actor; a pool listens to many at once."""
        patience = self._patience if starting else self._timeout * (1 + _ALIVE_SHARE)
        with selectors.PollSelector() as selector:
            selector.register(self.link.socket, selectors.EVENT_READ)
            while selector.select(min(patience, _LONGEST_POLL_SECONDS)):
                if message := self.receive():
                    return message
        raise self.hung()

    def hung(self) -> ActorFailedError:
        self._process.send_signal(signal.SIGUSR2)  # makes it write where it is
        time.sleep(0.3)
        return ActorFailedError(
            f"hung: no answer within actors.timeout_seconds, which is {self._timeout:g}.{self._crash_text()}"
        )

    def _how_it_died(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "closed its channel."
        if (left := self._crash_notes()).startswith(_UNFIT):
            raise InputError(f"actors.python: {self._python} {left.removeprefix(_UNFIT)}") from None
        if status >= 0:
            return f"exited with status {status}.{self._crash_text()}"
        name = getattr(signal.Signals._value2member_map_.get(-status), "name", f"signal {-status}")
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"was killed by {name}{hint}.{self._crash_text()}"

    def _crash_notes(self) -> str:
        self._crash_file.seek(0)
        return self._crash_file.read(1 << 16).decode(errors="replace")

    def _crash_text(self) -> str:
        lines = self._crash_notes().splitlines()
        frames = [line for line in lines if line.startswith("  File") and not _OWN_FRAME.search(line)]
        return "".join(f"\n{line}" for line in frames[:12])

    def ask_to_close(self) -> None:
        with contextlib.suppress(OSError):
            self.link.socket.shutdown(socket.SHUT_RDWR)

    def kill(self, grace_seconds: float = 0) -> None:
        """Ends the actor and whatever its simulator started."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._release()

    def _release(self) -> None:
        self.link.socket.close()
        self._crash_file.close()
        os.close(self._lifeline)
