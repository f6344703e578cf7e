"""A rank's handle on one actor process: starts it, exchanges messages with it, and finds out how it ended."""

import contextlib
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
from hvd_rl.config.env_settings import ActorSettings
from hvd_rl.envs.objections import Objection
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError, JobError
from hvd_rl.user_code import program_search_path

# An actor's rows as bytes, or a JSON object such as the description of its envs.
Message = bytearray | dict[str, Any]

# The program that an actor's interpreter runs. It loads this package by its path alone: with `actors.python`,
# our site-packages would bring in the very versions that the other virtualenv is there to avoid. Any Python can
# parse this text, and an unfit one writes the reason into the crash file. The first line names the process in `ps`.
_UNFIT = "unfit: "
_BOOTSTRAP = f"""# hvd_rl actor
import os, sys
def refuse(reason):
    crash_file = int(sys.argv[3])
    os.write(crash_file, ("{_UNFIT}" + reason).encode())
    sys.exit(1)
package_file = sys.argv.pop()
search_path = sys.argv.pop()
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
package = importlib.util.module_from_spec(spec)
sys.modules["hvd_rl"] = package
spec.loader.exec_module(package)
from hvd_rl.actors.process import main
main()
"""
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")

_START_UP_TIMEOUTS = 5  # making the envs may take this many times `actors.timeout_seconds`
_HEARTBEAT_SHARE = 0.1  # of the timeout, between two heartbeats
_LONGEST_POLL_SECONDS = 2_000_000  # poll counts milliseconds in 31 bits
_STACK_DUMP_SECONDS = 0.3
_EXIT_SECONDS = 5

_OUR_FRAME = re.compile(r'hvd_rl/(actors|envs)/|/threading\.py"|"<string>"')
_MOST_FRAMES_SHOWN = 12
_MOST_CRASH_BYTES = 1 << 16


class ActorFailedError(Exception):
    """The actor raised, crashed or hung, so a restart may help. The text completes "The actor ..."."""

    def as_start_up_error(self, recipe: EnvRecipe, settings: ActorSettings) -> InputError:
        """Returns the error that ends the job, since an env that never reached its first reset is not restarted."""
        interpreter = f" under actors.python ({settings.python})" if settings.python else ""
        return InputError(f"{recipe.key}: while starting {recipe.name}{interpreter}, its actor {self}")


class LaunchContext:
    """What actors inherit from this process, captured when their envs were asked for.

    An actor may start later, even while TensorFlow's import has redirected standard error.
    """

    def __init__(self, recipe: EnvRecipe, settings: ActorSettings) -> None:
        self.recipe = recipe
        self.settings = settings
        # A script's folder is on its path, and `module:callable` has to find the same modules in the actor.
        self.search_path = "" if settings.python else "\n".join(program_search_path())
        self.environment = _ONE_THREAD | environment_without_launcher() | {"CUDA_VISIBLE_DEVICES": ""}
        self.stderr = os.dup(2)
        weakref.finalize(self, os.close, self.stderr)


class Actor:
    """Starts an actor process for the envs `env_ids`. `StartRequest` explains the options.

    The process gets three descriptors: the socket, a lifeline pipe whose closing kills it, and a crash file into
    which it dumps its stack.
    """

    def __init__(
        self,
        context: LaunchContext,
        env_ids: range,
        seed: int,
        *,
        probe_seconds: float = 0,
        scout: bool = False,
        may_try_sharing: bool = False,
    ) -> None:
        self.warnings: list[str] = []  # all that it has said about its envs so far
        self.objections: list[Objection] = []
        self._python = context.settings.python or sys.executable
        self._timeout = context.settings.timeout_seconds
        self._step_silence = self._timeout * (1 + _HEARTBEAT_SHARE)
        self._allowed_silence = self._timeout * _START_UP_TIMEOUTS  # until its first rows arrive
        self._last_contact = time.monotonic()

        rank_socket, actor_socket = socket.socketpair()
        self.channel = channel.Channel(rank_socket, self._allowed_silence)
        actor_lifeline, self._lifeline = os.pipe()
        self._crash_file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `kill`)
        try:
            self._process = self._spawn(
                context, [actor_socket.fileno(), actor_lifeline, self._crash_file.fileno()]
            )
        except OSError as error:
            self._close_descriptors()
            raise _cannot_start(self._python, error) from None
        finally:
            actor_socket.close()
            os.close(actor_lifeline)

        request = channel.StartRequest(
            recipe=context.recipe,
            env_ids=list(env_ids),
            seed=seed,
            heartbeat_seconds=self._timeout * _HEARTBEAT_SHARE,
            scout=scout,
            may_try_sharing=may_try_sharing,
            probe_seconds=probe_seconds,
        )
        with contextlib.suppress(OSError):  # `receive` finds out why
            self.channel.send_json(request.to_json())

    def _spawn(self, context: LaunchContext, descriptors: list[int]) -> subprocess.Popen:
        package_file = str(Path(__file__).resolve().parent.parent / "__init__.py")
        return subprocess.Popen(
            [self._python, "-c", _BOOTSTRAP, *map(str, descriptors), context.search_path, package_file],
            stdin=subprocess.DEVNULL,
            stdout=context.stderr,  # our standard output may be a command's JSON
            stderr=context.stderr,
            pass_fds=descriptors,
            start_new_session=True,
            env=context.environment,
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def deadline(self) -> float:
        """The `time.monotonic()` after which a silent actor counts as hung."""
        return self._last_contact + self._allowed_silence

    def send(self, commands: bytes) -> None:
        self._last_contact = time.monotonic()
        with contextlib.suppress(OSError):  # `receive` finds out why
            self.channel.send(channel.ARRAY, commands)

    def receive(self) -> Message | None:
        """Returns its next message, or None for a heartbeat or a warning.

        Raises ActorFailedError where a restart may help, and InputError or JobError where it cannot.
        """
        try:
            kind, payload = self.channel.receive()
        except (EOFError, OSError):
            raise ActorFailedError(self._cause_of_death()) from None
        self._last_contact = time.monotonic()
        if kind == channel.ARRAY:
            self._allowed_silence = self._step_silence
            return payload
        if kind == channel.HEARTBEAT:
            return None
        message = json.loads(payload)
        if "input_error" in message:
            raise InputError(message["input_error"])
        if "job_error" in message:
            raise JobError(message["job_error"])
        if "traceback" in message:
            raise ActorFailedError(f"raised:\n{message['traceback'].rstrip()}")
        self.warnings += message.pop("warnings", [])
        self.objections += [Objection(*fields) for fields in message.pop("objections", [])]
        return message or None

    def wait_for_json(self, *, starting: bool) -> dict[str, Any]:
        """Waits for its next JSON message. This is for a lone actor; a pool polls many at once."""
        silence = self._allowed_silence if starting else self._step_silence
        with selectors.PollSelector() as selector:
            selector.register(self.channel.socket, selectors.EVENT_READ)
            while selector.select(min(silence, _LONGEST_POLL_SECONDS)):
                message = self.receive()
                if isinstance(message, dict):
                    return message
        raise self.hang_error()

    def hang_error(self) -> ActorFailedError:
        """Makes the actor dump its stack, and returns an error that shows where it is stuck."""
        self._process.send_signal(signal.SIGUSR2)
        time.sleep(_STACK_DUMP_SECONDS)
        return ActorFailedError(
            f"hung: no answer within actors.timeout_seconds, which is {self._timeout:g}.{self._dumped_stack()}"
        )

    def _cause_of_death(self) -> str:
        """Returns how the process ended. Raises an InputError if its interpreter cannot run an actor at all."""
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "closed its channel."
        crash_text = self._read_crash_file()
        if crash_text.startswith(_UNFIT):
            raise InputError(f"actors.python: {self._python} {crash_text.removeprefix(_UNFIT)}") from None
        if status >= 0:
            return f"exited with status {status}.{self._dumped_stack()}"
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"was killed by {_signal_name(-status)}{hint}.{self._dumped_stack()}"

    def _read_crash_file(self) -> str:
        self._crash_file.seek(0)
        return self._crash_file.read(_MOST_CRASH_BYTES).decode(errors="replace")

    def _dumped_stack(self) -> str:
        """Returns the simulator's frames from the crash file, each on a new line."""
        lines = self._read_crash_file().splitlines()
        frames = [line for line in lines if line.startswith("  File") and not _OUR_FRAME.search(line)]
        return "".join(f"\n{frame}" for frame in frames[:_MOST_FRAMES_SHOWN])

    def ask_to_close(self) -> None:
        """Shuts the socket, upon which the actor closes its envs and exits."""
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def kill(self, grace_seconds: float = 0) -> None:
        """Ends the actor and whatever its simulator started, after `grace_seconds` for it to exit by itself."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        self.channel.socket.close()
        self._crash_file.close()
        os.close(self._lifeline)


def _cannot_start(python: str, error: OSError) -> InputError:
    """Returns the error for an interpreter that cannot be run. Often its virtualenv was named in its place."""
    is_folder = os.path.isdir(python)  # noqa: PTH112 (unlike Path.is_dir, it never raises)
    reason = "it is a folder" if is_folder else error.strerror
    python_inside = Path(python, "bin", "python")
    hint = f" Name the interpreter: {python_inside}" if os.access(python_inside, os.X_OK) else ""
    return InputError(f"actors.python: cannot start {python}: {reason}.{hint}")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
