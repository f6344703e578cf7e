"""Reads the pickle of a Stable-Baselines3 replay buffer, in place and without PyTorch."""

import mmap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hvd_rl.config.reading import ReadingSettings
from hvd_rl.datasets.codecs.pickles import Inert, load_pickle, plain_dtype
from hvd_rl.datasets.discovery import Source
from hvd_rl.datasets.episodes.steps import Spans, Steps, block_of, block_parts, judge_ends, spans_of
from hvd_rl.datasets.guards import Unreadable
from hvd_rl.datasets.log import Log, LogPart
from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.spaces.action_units import are_normalized
from hvd_rl.datasets.spaces.box_actions import ROUNDING, bounds_of, bounds_text, from_normalized
from hvd_rl.datasets.spaces.stated_spaces import stated_action, stated_observation
from hvd_rl.datasets.values import flags, nested_leaves
from hvd_rl.specs.episodes import Episode, EpisodeBlock
from hvd_rl.specs.spaces import ActionSpec, Leaves, ObservationSpec

_KEYS = ("observations", "actions", "rewards", "dones", "pos", "full", "observation_space", "action_space")
_UNKNOWN_END = "the episode's start is overwritten, so its end may be a time limit or a termination"


def open_sb3(source: Source, settings: ReadingSettings) -> Log:
    file = source.place
    state = _attributes(file)
    notes = Notes()
    action = stated_action(_space_as_dict(state["action_space"]))
    buffer = _Buffer.of(state, stated_observation(_space_as_dict(state["observation_space"]), notes))
    if action.low and _are_normalized(buffer, action, settings):
        buffer = buffer.in_env_units(action)
    if buffer.full and not buffer.next_observations:
        # The slot at the cursor already holds the newest step's successor.
        notes.drop("its observation is overwritten", buffer.envs)

    marks_timeouts = state.get("handle_timeout_termination") and "timeouts" in state
    if marks_timeouts and settings.strict:
        # A loop of one's own often passes no infos, and then none is marked.
        marks_timeouts = state["timeouts"][buffer.slots].any()
    parts = []
    for env in range(buffer.envs):
        dones = flags(state["dones"][buffer.slots, env], "dones")
        if marks_timeouts:
            timeouts = flags(state["timeouts"][buffer.slots, env], "timeouts")
            spans = spans_of(dones & ~timeouts, dones)
        else:
            spans = _spans_without_timeouts(buffer, dones, settings.time_limit_steps, notes)
        parts += buffer.parts(f"{file}: env {env}", env, spans, last_is_running=not dones[-1:].all())
    return Log("Stable-Baselines3", [file], buffer.spec, action, parts, notes)


def _are_normalized(buffer: "_Buffer", action: ActionSpec, settings: ReadingSettings) -> bool:
    """Returns whether a Box's actions are stored in [-1, 1].

    The library's agents store them so, and other programs that use its buffer, such as CleanRL's, do not.
    """
    actions = buffer.actions[buffer.slots].reshape(-1, action.count)
    bounds = bounds_of(action)
    could_be = np.abs(actions).max(initial=0) <= 1 + ROUNDING and np.isfinite(bounds).all()
    if not settings.strict:
        return bool(could_be)
    if settings.actions_normalized and not could_be:
        raise Unreadable(
            "its actions pass [-1, 1] or have no bounds, so they are in the env's own units. "
            "Leave out dataset.actions_normalized."
        )
    if settings.actions_normalized is not None:
        return settings.actions_normalized
    normalized = are_normalized(actions, bounds)
    if normalized is None:
        extent = bounds_text(actions.min(axis=0), actions.max(axis=0))
        raise Unreadable(
            f"its actions span {extent}, in the bounds {bounds_text(*bounds)}, and may be in either of two units. "
            "If a loop such as CleanRL's stored the env's own, set dataset.actions_normalized=false. If an agent of "
            "Stable-Baselines3 filled it, with [-1, 1] for the whole range, set dataset.actions_normalized=true."
        )
    return normalized


def _attributes(file: Path) -> dict[str, Any]:
    """Returns the attributes of the pickled buffer. Its arrays are views of the memory-mapped file."""
    with file.open("rb") as stream:
        data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    pickled = load_pickle(data, skips_object_arrays=True)  # A HerReplayBuffer has one, of infos.
    state = pickled.state if isinstance(pickled, Inert) and isinstance(pickled.state, dict) else {}
    for key in _KEYS:
        if key not in state:
            raise Unreadable(f"is not a Stable-Baselines3 ReplayBuffer: it has no `{key}`.")
    return state


def _space_as_dict(space: Inert) -> dict[str, Any]:
    """Returns a pickled Gymnasium space in the form that `stated_spaces` takes."""
    _, _, class_name = space.name.rpartition(".")
    described = space.state | {"type": class_name}
    subspaces = described.get("spaces")
    if isinstance(subspaces, dict):
        described["subspaces"] = {key: _space_as_dict(subspace) for key, subspace in subspaces.items()}
    if class_name == "Box":
        described |= {"shape": described["low"].shape, "dtype": plain_dtype(described["dtype"])}
    return described


def _spans_without_timeouts(
    buffer: "_Buffer", dones: np.ndarray, time_limit: int | None, notes: Notes
) -> Spans:
    """Returns an env's episodes, in a buffer whose one flag stands for both kinds of end."""
    flagged = spans_of(dones, dones)
    has_start = (flagged.starts > 0) | (not buffer.full)
    spans = judge_ends(flagged, flagged.lengths, time_limit, notes, whole=has_start)
    if not buffer.next_observations:
        return spans  # a last step that is not terminal is dropped anyway, for lack of a successor
    end_unknown = flagged.terminated & ~(spans.terminated | spans.truncated)
    notes.drop(_UNKNOWN_END, end_unknown.sum())
    return replace(spans, stops=spans.stops - end_unknown)


@dataclass(frozen=True)
class _Buffer:
    """The buffer's arrays. Each is [slots, envs, ...], and time runs down the first axis for each env."""

    spec: ObservationSpec
    observations: Leaves
    next_observations: Leaves  # empty with `optimize_memory_usage`
    actions: np.ndarray
    rewards: np.ndarray
    slots: np.ndarray  # those that hold steps, oldest first
    full: bool

    @classmethod
    def of(cls, state: dict[str, Any], spec: ObservationSpec) -> "_Buffer":
        observations = tuple(leaf for _, leaf in nested_leaves(state["observations"]))
        has_next = not state.get("optimize_memory_usage")
        next_observations: Leaves = ()
        if has_next:
            next_observations = tuple(leaf for _, leaf in nested_leaves(state["next_observations"]))
        arrays = (*observations, *next_observations, state["actions"], state["rewards"], state["dones"])
        if not all(isinstance(array, np.ndarray) and array.ndim > 1 for array in arrays):
            raise Unreadable("holds something other than arrays of numbers for its steps.")
        capacity = len(observations[0])
        cursor = int(state["pos"])
        full = bool(state["full"])
        if len({array.shape[:2] for array in arrays}) > 1 or not 0 <= cursor < capacity:
            raise Unreadable(f"its arrays differ in length, or `pos` ({cursor}) lies outside them.")
        if full:
            oldest = cursor if has_next else cursor + 1
            slots = np.arange(oldest, cursor + capacity) % capacity
        else:
            slots = np.arange(cursor)
        return cls(spec, observations, next_observations, state["actions"], state["rewards"], slots, full)

    @property
    def envs(self) -> int:
        return int(self.actions.shape[1])

    def in_env_units(self, action: ActionSpec) -> "_Buffer":
        """Returns the buffer with a Box's actions stretched from [-1, 1] to its bounds."""
        flat_actions = self.actions.reshape(*self.rewards.shape[:2], -1)
        return replace(self, actions=from_normalized(flat_actions, action))

    def parts(self, env_place: str, env: int, spans: Spans, *, last_is_running: bool) -> list[LogPart]:
        """Returns the parts that read one env's episodes."""
        has_steps = spans.lengths > 0
        names = np.array([f"{env}:{number}" for number in range(len(spans))], object)[has_steps]
        spans = spans[has_steps]

        def place(number: int) -> str:
            return f"{env_place}, from row {self.slots[spans.starts[number]]}"

        def read(chosen: slice, notes: Notes) -> EpisodeBlock:
            slots = self.slots[spans[chosen].rows]
            observations = self._take(self.observations, slots, env)
            next_observations = self._take(self.next_observations, slots, env)
            steps = Steps(observations, self.actions[slots, env], self.rewards[slots, env], next_observations)
            # A second call of learn() resets the env and leaves no mark.
            return block_of(names[chosen], steps, spans[chosen], notes, breaks_are_resets=True)

        def read_running(notes: Notes) -> list[Episode]:
            """Reads the unfinished episode, whose last successor is in the slot at the cursor."""
            slots = self.slots[spans[-1:].rows]
            cursor = (slots[-1] + 1) % len(self.actions)
            episode = Episode(
                id=names[-1],
                observations=self._take(self.observations, np.append(slots, cursor), env),
                actions=self.actions[slots, env],
                rewards=self.rewards[slots, env],
                terminated=False,
                truncated=spans.truncated[-1],
            )
            return [episode]

        if self.next_observations or not last_is_running:
            return block_parts(spans.lengths, self.spec, place, read)
        return [*block_parts(spans.lengths[:-1], self.spec, place, read), LogPart(place(-1), read_running)]

    def _take(self, leaves: Leaves, slots: np.ndarray, env: int) -> Leaves:
        if not leaves:
            return ()
        return tuple(
            leaf[slots, env].reshape(len(slots), *field.shape)
            for leaf, field in zip(leaves, self.spec.fields, strict=True)
        )
