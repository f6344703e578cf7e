"""The messages that a rank and an actor process exchange over their socket.

The rank sends a `StartRequest`, and the actor answers with a description of its envs, both as JSON. From then on,
the rank sends an array with one command for each env, and the actor answers with an array of rows.
"""

import dataclasses
import json
import math
import socket
import struct
from typing import Any

import numpy as np

from hvd_rl.arguments import as_typed_json, from_typed_json
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.specs.hindsight import hindsight_columns
from hvd_rl.specs.rows import Column, row_columns
from hvd_rl.specs.spaces import TaskSpec

# The kinds of message.
JSON = 0
ARRAY = 1
HEARTBEAT = 2  # sent between the steps of slow envs, so that their sum is not taken for a hang

# The `op` of a command to one env.
IDLE = 0
STEP = 1  # also resets the env if its episode ends
STEP_ONLY = 2  # leaves that to a RESET, unless the episode was only a life of a game
RESET = 3
NO_SEED = -1  # for the RESET of a game that goes on with its own generator

_HEADER = struct.Struct("<BQ")  # the kind of message, and the bytes in its payload
_LONGEST_TIMEOUT_SECONDS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class StartRequest:
    """The first message to an actor, which says what envs to make."""

    recipe: EnvRecipe
    env_ids: list[int]  # their numbers in the whole job
    seed: int
    heartbeat_seconds: float
    # A scout first says whether the recipe gives a vector env. If not, it makes only the first of `env_ids`.
    scout: bool
    # A scout may instead try whether envs can share a process, say so, and end; see `sharing.py`.
    may_try_sharing: bool
    # If not 0, the actor plays its env at random for this long, and reports what it measured.
    probe_seconds: float

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        return data | {"recipe": as_typed_json(data["recipe"])}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "StartRequest":
        fields = dict(data)
        fields["recipe"] = EnvRecipe(**from_typed_json(data["recipe"]))
        return cls(**fields)


def command_dtype(task: TaskSpec) -> np.dtype:
    """Returns the layout of a command to one env. RESET uses the seed, and the steps use the action."""
    action = task.action.field
    return np.dtype([("seed", "i8"), ("action", action.dtype, action.shape), ("op", "u1")])


def row_dtype(task: TaskSpec, recipe: EnvRecipe) -> np.dtype:
    """Returns the layout of an actor's row: the replay buffer's columns, and then those that only metrics need."""
    columns = row_columns(task) | hindsight_columns(recipe.hindsight_goals)
    if task.seats:
        columns["is_learned"] = Column((), "bool")  # as in a `Turn`
    stored = [(name, column.dtype, column.shape) for name, column in columns.items()]
    for_metrics = [
        ("env", "i4"),  # the env's index within its actor
        ("ended", "?"),  # the episode, or the game if episodes are only its lives
        ("score", "f8"),  # of that so far
        ("length", "i8"),
        ("info", "f8", (len(recipe.info_metrics),)),  # valid only where `ended`
    ]
    return np.dtype([*stored, *for_metrics], align=True)


class Channel:
    """One end of the socket. A call raises an OSError after `timeout_seconds` without progress."""

    def __init__(self, connection: socket.socket, timeout_seconds: float | None = None) -> None:
        self.socket = connection
        if timeout_seconds:
            # The kernel keeps the timeout, because Python's would add a system call to each of ours.
            timeval = struct.pack("ll", math.ceil(min(timeout_seconds, _LONGEST_TIMEOUT_SECONDS)), 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)

    def send(self, kind: int, payload: bytes = b"") -> None:
        self.socket.sendall(_HEADER.pack(kind, len(payload)) + payload)

    def send_json(self, message: dict[str, Any]) -> None:
        self.send(JSON, json.dumps(message).encode())

    def receive(self) -> tuple[int, bytearray]:
        """Returns the next message's kind and payload. Raises EOFError if the other side has gone."""
        kind, size = _HEADER.unpack(self._read_exactly(_HEADER.size))
        return kind, self._read_exactly(size)

    def _read_exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        unfilled = memoryview(data)
        while unfilled:
            received = self.socket.recv_into(unfilled)
            if not received:
                raise EOFError
            unfilled = unfilled[received:]
        return data
