"""The actor process. It only steps envs, and imports neither TensorFlow nor Horovod."""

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
from hvd_rl.actors.probe import probe, probe_vector
from hvd_rl.actors.stepping.stepper import Stepper
from hvd_rl.actors.stepping.steppers import make_stepper
from hvd_rl.actors.stepping.vector_stepper import VectorStepper
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.errors import InputError, ReportedError

# Envs outlive `main`, so that multiprocessing ends their daemons before these find their pipes closed.
_KEPT: list[Stepper] = []


def main() -> None:
    connection, lifeline, crash_file = map(int, sys.argv[1:4])
    del sys.argv[1:]  # some simulators parse it
    for descriptor in (connection, lifeline, crash_file):
        os.set_inheritable(descriptor, False)
    _die_with_rank(lifeline)
    _outlast_stop_signals()
    faulthandler.enable(crash_file)
    faulthandler.register(signal.SIGUSR2, crash_file)
    link = channel.Channel(socket.socket(fileno=connection))
    os.register_at_fork(after_in_child=link.socket.close)  # or the rank would not notice this process's end
    try:
        _serve(link)
    except ReportedError as error:
        link.send_json({"fatal": str(error), "input": isinstance(error, InputError)})
    except Exception as error:
        with contextlib.suppress(OSError):
            link.send_json({"raised": _simulator_traceback(error)})
    if not multiprocessing.active_children():
        _KEPT.clear()  # or ale-py would report its games as leaked


def _outlast_stop_signals() -> None:
    """Slurm signals every process of a job. The rank decides when to stop, and needs its actors until then.

    A handler, unlike SIG_IGN, is not inherited by the programs that a simulator starts. A forked child gets the
    usual ones back, and the signals are blocked until it has them, since it may be terminated at once.
    """
    usual: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
    forking = threading.local()

    def outlast(*_: object) -> None:
        pass

    def block() -> None:
        forking.blocked = signal.pthread_sigmask(signal.SIG_BLOCK, usual)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.blocked)

    def restore() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is outlast:
                signal.signal(number, handler)
        unblock()

    for number in usual:
        signal.signal(number, outlast)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def _simulator_traceback(error: Exception) -> str:
    """Without the frames that lead to the simulator. An error in this package keeps them all."""
    frame, package = error.__traceback__, f"{Path(__file__).parents[1]}/"
    while frame and frame.tb_frame.f_code.co_filename.startswith(package):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame or error.__traceback__))


def _serve(link: channel.Channel) -> None:
    start = json.loads(link.receive()[1])
    last_sent = time.monotonic()

    def alive() -> None:
        nonlocal last_sent
        if time.monotonic() - last_sent > start["alive_seconds"]:
            link.send(channel.ALIVE)
            last_sent = time.monotonic()

    def pass_on_warnings() -> None:
        for text in stepper.new_warnings():
            link.send_json({"warning": text})

    def announce(is_vector: bool) -> None:
        link.send_json({"vector": is_vector})

    recipe = EnvRecipe(**start["recipe"])
    stepper = make_stepper(recipe, start["ids"], start["seed"], alive, announce if start["scout"] else None)
    _KEPT.append(stepper)
    description: dict[str, Any] = {"task": stepper.task.to_json(), "frame_stack": stepper.frame_stack}
    description["together"] = isinstance(stepper, VectorStepper)
    link.send_json(description | {"warnings": stepper.new_warnings()})
    if start["probe"]:
        seen = (probe_vector if recipe.in_lockstep else probe)(stepper, start["seed"], start["probe"])
        pass_on_warnings()
        link.send_json(seen)
    order_dtype = channel.order_dtype(stepper.task)
    while True:
        try:
            _, orders = link.receive()
        except (EOFError, ConnectionError):
            break
        last_sent = time.monotonic()
        rows = stepper.obey(np.frombuffer(orders, order_dtype))
        pass_on_warnings()  # first, since the rank stops listening once it has its last rows
        link.send(channel.ARRAY, rows.tobytes())
    for env in stepper.envs:
        env.close()


def _die_with_rank(lifeline: int) -> None:
    """End this process and all that it started when the rank's end of the pipe closes.

    The kernel does it, even while a simulator's C code holds the interpreter's lock. The thread is for
    sandboxed kernels that send no such signal.
    """
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
