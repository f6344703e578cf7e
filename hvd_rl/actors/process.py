"""The main program of an actor process. It only steps envs, and imports neither TensorFlow nor Horovod."""

import contextlib
import faulthandler
import fcntl
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.probe import probe_single_env, probe_vector_env
from hvd_rl.actors.sharing import can_share_a_process, is_worth_a_trial
from hvd_rl.actors.stepping.factory import make_stepper
from hvd_rl.actors.stepping.stepper import Stepper
from hvd_rl.actors.stepping.vector_stepper import VectorStepper
from hvd_rl.errors import InputError, ReportedError

# Keeps the envs alive after `main`, so that multiprocessing ends their daemons before these find their pipes closed.
_LIVE_STEPPERS: list[Stepper] = []


def main() -> None:
    """Serves the rank until it closes the socket, and tells it of any exception."""
    connection, lifeline, crash_file = map(int, sys.argv[1:4])
    del sys.argv[1:]  # some simulators parse it
    for descriptor in (connection, lifeline, crash_file):
        os.set_inheritable(descriptor, False)
    _die_with_rank(lifeline)
    _ignore_stop_signals()
    faulthandler.enable(crash_file)
    faulthandler.register(signal.SIGUSR2, crash_file)
    rank = channel.Channel(socket.socket(fileno=connection))
    # If a forked child kept the socket open, the rank would not notice this process's end.
    os.register_at_fork(after_in_child=rank.socket.close)
    try:
        _Server(rank).serve()
    except InputError as error:
        rank.send_json({"input_error": str(error)})
    except ReportedError as error:
        rank.send_json({"job_error": str(error)})
    except Exception as error:
        with contextlib.suppress(OSError):
            rank.send_json({"traceback": _simulator_traceback(error)})
    if not multiprocessing.active_children():
        _LIVE_STEPPERS.clear()  # or ale-py would report its games as leaked


class _Server:
    """The actor's side of the conversation that `channel` describes."""

    def __init__(self, rank: channel.Channel) -> None:
        self._rank = rank
        _, payload = rank.receive()
        self._request = channel.StartRequest.from_json(json.loads(payload))
        self._last_contact = time.monotonic()

    def serve(self) -> None:
        request = self._request
        if request.may_try_sharing and is_worth_a_trial(request.recipe):
            self._rank.send_json({"is_vector": False, "tries_sharing": True})
            self._rank.send_json(
                {"can_share": can_share_a_process(request.recipe, request.env_ids, request.seed)}
            )
            return
        announce = self._announce_vector if request.scout else None
        stepper = make_stepper(request.recipe, request.env_ids, request.seed, self._heartbeat, announce)
        _LIVE_STEPPERS.append(stepper)
        self._describe(stepper)
        if request.probe_seconds:
            self._probe(stepper)
        self._execute_commands(stepper)
        for env in stepper.envs:
            env.close()

    def _heartbeat(self) -> None:
        if time.monotonic() - self._last_contact > self._request.heartbeat_seconds:
            self._rank.send(channel.HEARTBEAT)
            self._last_contact = time.monotonic()

    def _announce_vector(self, is_vector: bool) -> None:
        self._rank.send_json({"is_vector": is_vector})

    def _describe(self, stepper: Stepper) -> None:
        description = {
            "task": stepper.task.to_json(),
            "frame_stack": stepper.frame_stack,
            "steps_together": isinstance(stepper, VectorStepper),
        }
        self._rank.send_json(
            description | {"warnings": stepper.new_warnings(), "objections": stepper.objections}
        )

    def _probe(self, stepper: Stepper) -> None:
        request = self._request
        probe = probe_vector_env if request.recipe.in_lockstep else probe_single_env
        measurements = probe(stepper, request.seed, request.probe_seconds)
        self._rank.send_json(measurements | {"warnings": stepper.new_warnings()})

    def _execute_commands(self, stepper: Stepper) -> None:
        """Answers each array of commands with its rows, until the rank closes the socket."""
        command_dtype = channel.command_dtype(stepper.task)
        while True:
            try:
                _, payload = self._rank.receive()
            except (EOFError, ConnectionError):
                return
            self._last_contact = time.monotonic()
            rows = stepper.execute(np.frombuffer(payload, command_dtype))
            # Warnings go first, since the rank stops listening once it has its last rows.
            if warnings := stepper.new_warnings():
                self._rank.send_json({"warnings": warnings})
            self._rank.send(channel.ARRAY, rows.tobytes())


def _simulator_traceback(error: Exception) -> str:
    """Returns the traceback from the simulator's first frame on. An error within this package keeps all frames."""
    package_folder = f"{Path(__file__).parents[1]}/"
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(package_folder):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry or error.__traceback__))


def _ignore_stop_signals() -> None:
    """Makes this process survive SIGTERM and SIGINT, while the processes that its simulator starts do not.

    Slurm signals every process of a job, but the rank decides when to stop, and needs its actors until then.

    A handler, unlike SIG_IGN, is not inherited by a program that is executed. A forked child gets the default
    handlers back, and the signals are blocked until it has them, since it may be terminated at once.
    """
    default_handlers: dict[int, Any] = {
        signal.SIGTERM: signal.SIG_DFL,
        signal.SIGINT: signal.default_int_handler,
    }
    forking_thread = threading.local()

    def ignore(*_: object) -> None:
        pass

    def block() -> None:
        forking_thread.earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, default_handlers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.earlier_mask)

    def restore_defaults() -> None:
        for number, handler in default_handlers.items():
            if signal.getsignal(number) is ignore:
                signal.signal(number, handler)
        unblock()

    for number in default_handlers:
        signal.signal(number, ignore)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)


def _die_with_rank(lifeline: int) -> None:
    """Arranges that this process and all that it started are killed when the rank's end of the pipe closes.

    The kernel sends the signal, so it works even while a simulator's C code holds the interpreter's lock. The
    thread is for sandboxed kernels that send no such signal.
    """
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def kill_group_at_end_of_file() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=kill_group_at_end_of_file, daemon=True).start()
