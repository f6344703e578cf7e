"""The pickle of a Stable-Baselines3 replay buffer, read in place and without PyTorch."""

import mmap
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.pickles import Inert, load_pickle, plain_dtype
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.box_actions import from_normalized
from hvd_rl.datasets.spaces.stated_spaces import stated_action, stated_observation
from hvd_rl.datasets.steps import Spans, Steps, block_of, block_parts, judge_ends, spans_of
from hvd_rl.datasets.values import flags, nested_leaves
from hvd_rl.specs.episodes import Episode, EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, Leaves, ObservationSpec

_KEYS = ("observations", "actions", "rewards", "dones", "pos", "full", "observation_space", "action_space")
_UNKNOWN_END = "the episode's start is overwritten, so its end may be a time limit or a termination"


def open_sb3(source: Source, settings: ReadingSettings) -> Log:
    with (file := source.place).open("rb") as stream:
        pickled = load_pickle(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    state = pickled.state if isinstance(pickled, Inert) and isinstance(pickled.state, dict) else {}
    if missing := [key for key in _KEYS if key not in state]:
        raise Unreadable(f"is not a Stable-Baselines3 ReplayBuffer: it has no `{missing[0]}`.")
    action = stated_action(_described(state["action_space"]))
    limit, notes = settings.time_limit_steps, Notes()
    buffer = _Buffer.of(state, stated_observation(_described(state["observation_space"]), notes))
    if action.low and not settings.actions_normalized:
        buffer = buffer.in_own_units(action)
    # The slot at the cursor already holds the newest step's successor.
    notes.drop("its observation is overwritten", buffer.envs * (buffer.full and not buffer.after))
    marked = state.get("handle_timeout_termination") and "timeouts" in state
    parts = []
    for env in range(buffer.envs):
        dones = flags(state["dones"][buffer.slots, env], "dones")
        timeouts = flags(state["timeouts"][buffer.slots, env], "timeouts") if marked else np.zeros_like(dones)
        spans = spans_of(dones & ~timeouts, dones)
        if not marked:
            ended, whole = spans.terminated, (spans.starts > 0) | (not buffer.full)
            spans = judge_ends(spans, spans.lengths, limit, notes, whole=whole)
            unknown = ended & ~(spans.terminated | spans.truncated) & bool(buffer.after)
            notes.drop(_UNKNOWN_END, unknown.sum())
            spans = replace(spans, stops=spans.stops - unknown)
        parts += buffer.parts(f"{file}: env {env}", env, spans, running=not dones[-1:].all())
    return Log("Stable-Baselines3", [file], buffer.spec, action, parts, notes)


def _described(space: Inert) -> dict[str, Any]:
    described = space.state | {"type": space.name.rpartition(".")[2]}
    if isinstance(subspaces := described.get("spaces"), dict):
        described["subspaces"] = {key: _described(subspace) for key, subspace in subspaces.items()}
    if described["type"] == "Box":
        described |= {"shape": described["low"].shape, "dtype": plain_dtype(described["dtype"])}
    return described


@dataclass(frozen=True)
class _Buffer:
    """Every array is [slots, envs, ...]: time runs down the first axis for each env on its own."""

    spec: ObservationSpec
    now: Leaves
    after: Leaves  # empty with `optimize_memory_usage`
    actions: np.ndarray
    rewards: np.ndarray
    slots: np.ndarray  # the live ones, oldest first
    full: bool

    @classmethod
    def of(cls, state: dict[str, Any], spec: ObservationSpec) -> "_Buffer":
        now = tuple(leaf for _, leaf in nested_leaves(state["observations"]))
        paired = not state.get("optimize_memory_usage")
        after = tuple(leaf for _, leaf in nested_leaves(state["next_observations"])) if paired else ()
        arrays = (*now, *after, state["actions"], state["rewards"], state["dones"])
        if not all(isinstance(array, np.ndarray) and array.ndim > 1 for array in arrays):
            raise Unreadable("holds something other than arrays of numbers for its steps.")
        size, cursor, full = len(now[0]), int(state["pos"]), bool(state["full"])
        if len({array.shape[:2] for array in arrays}) > 1 or not 0 <= cursor < size:
            raise Unreadable(f"its arrays differ in length, or `pos` ({cursor}) lies outside them.")
        slots = np.arange(cursor + (not paired), cursor + size) % size if full else np.arange(cursor)
        return cls(spec, now, after, state["actions"], state["rewards"], slots, full)

    @property
    def envs(self) -> int:
        return int(self.actions.shape[1])

    def in_own_units(self, action: ActionSpec) -> "_Buffer":
        """The library's agents store a Box's actions in [-1, 1]. A buffer that passes that was filled by hand."""
        if np.abs(self.actions[self.slots]).max(initial=0) > 1.001 or not np.isfinite(action.bounds).all():
            return self
        return replace(
            self, actions=from_normalized(self.actions.reshape(*self.rewards.shape[:2], -1), action)
        )

    def parts(self, where: str, env: int, spans: Spans, running: bool) -> list[LogPart]:
        """`running`: the env's last episode has not ended."""
        names = np.array([f"{env}:{number}" for number in range(len(spans))], object)[spans.lengths > 0]
        spans = spans[spans.lengths > 0]

        def place(number: int) -> str:
            return f"{where}, from row {self.slots[spans.starts[number]]}"

        def read(chosen: slice, notes: Notes) -> EpisodeBlock:
            slots = self.slots[spans[chosen].rows]
            now, after = self._rows(self.now, slots, env), self._rows(self.after, slots, env)
            steps = Steps(now, self.actions[slots, env], self.rewards[slots, env], after)
            # A second call of learn() resets the env and leaves no mark.
            return block_of(names[chosen], steps, spans[chosen], notes, breaks_are_resets=True)

        def read_running(notes: Notes) -> list[Episode]:
            slots = self.slots[spans[-1:].rows]
            now = self._rows(self.now, np.append(slots, (slots[-1] + 1) % len(self.actions)), env)
            actions, rewards = self.actions[slots, env], self.rewards[slots, env]
            return [Episode(names[-1], now, actions, rewards, False, spans.truncated[-1])]

        if self.after or not running:
            return block_parts(spans.lengths, self.spec, place, read)
        return [*block_parts(spans.lengths[:-1], self.spec, place, read), LogPart(place(-1), read_running)]

    def _rows(self, leaves: Leaves, slots: np.ndarray, env: int) -> Leaves:
        pairs = zip(leaves, self.spec.fields, strict=True) if leaves else ()
        return tuple(leaf[slots, env].reshape(len(slots), *field.shape) for leaf, field in pairs)
