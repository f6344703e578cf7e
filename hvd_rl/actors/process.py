"""The actor process. It only steps envs, and imports neither TensorFlow nor Horovod."""

import contextlib
import faulthandler
import fcntl
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.envs.recipe import EnvRecipe
from hvd_rl.actors.envs.stepper import Stepper
from hvd_rl.actors.probe import probe
from hvd_rl.errors import InputError, ReportedError


def main() -> None:
    connection, lifeline, crash_file = map(int, sys.argv[1:4])
    del sys.argv[1:]  # some simulators parse it
    for descriptor in (connection, lifeline, crash_file):
        os.set_inheritable(descriptor, False)
    _die_with_rank(lifeline)
    # Slurm signals every process of a job. The rank decides when to stop, and needs its actors until then.
    # A handler, unlike SIG_IGN, is not inherited by the programs that a simulator starts.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    faulthandler.enable(crash_file)
    faulthandler.register(signal.SIGUSR2, crash_file)
    link = channel.Channel(socket.socket(fileno=connection))
    try:
        _serve(link)
    except ReportedError as error:
        link.send_json({"fatal": str(error), "input": isinstance(error, InputError)})
    except Exception as error:
        with contextlib.suppress(OSError):
            link.send_json({"raised": _simulator_traceback(error)})


def _simulator_traceback(error: Exception) -> str:
    """Without the frames that lead to the simulator. An error in this package keeps them all."""
    frame, own = error.__traceback__, str(Path(__file__).parent)
    while frame and frame.tb_frame.f_code.co_filename.startswith(own):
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

    stepper = Stepper(EnvRecipe(**start["recipe"]), start["ids"], start["seed"], alive)
    link.send_json({"task": stepper.task.to_json(), "frame_stack": stepper.frame_stack})
    if start["probe"]:
        link.send_json(probe(stepper, start["seed"], start["probe"]))
    order_dtype = channel.order_dtype(stepper.task)
    while True:
        try:
            _, orders = link.receive()
        except (EOFError, ConnectionError):
            break
        last_sent = time.monotonic()
        link.send(channel.ARRAY, stepper.obey(np.frombuffer(orders, order_dtype)).tobytes())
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
