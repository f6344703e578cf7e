"""What `--baseline` names: a constant action, a column of a rule's decisions, another run, or a function."""

import functools
import inspect
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from hvd_rl.datasets.guards import listing
from hvd_rl.datasets.spaces.task_matching import describe_actions
from hvd_rl.datasets.tables.categories import indices_among
from hvd_rl.errors import InputError
from hvd_rl.runs.config_file import is_run
from hvd_rl.serving.saved_run import SavedRun
from hvd_rl.specs.spaces import ActionSpec
from hvd_rl.urls import url_of
from hvd_rl.user_code import describe_exception, load_callable


@dataclass(frozen=True)
class Constant:
    name: str
    label: str

    def action(self, spec: ActionSpec) -> np.ndarray:
        """Returns the action as a network gives it."""
        try:
            value = self.label if spec.discrete else yaml.safe_load(self.label)
        except yaml.YAMLError:
            value = self.label
        return stored_actions([value], spec, lambda _: f"--baseline {self.name}")[0]


@dataclass(frozen=True)
class Column:
    name: str
    columns: list[str]  # one for each element of the action


@dataclass(frozen=True)
class Function:
    name: str
    function: Callable[..., Any]

    def actions(
        self,
        observations: Sequence[Any],
        masks: np.ndarray | None,
        spec: ActionSpec,
        place: Callable[[int], str],
        labelled: ActionSpec | None = None,
    ) -> np.ndarray:
        """Calls it on each observation, and returns the actions as a network gives them.

        In an env whose actions a log has `labelled`, it may answer with those labels.
        """
        takes_mask = "mask" in inspect.signature(self.function).parameters
        if takes_mask and masks is None:
            masks = np.ones((len(observations), spec.count), bool)
        answers = []
        for index, observation in enumerate(observations):
            try:
                options = {"mask": masks[index].copy()} if takes_mask and masks is not None else {}
                answers.append(self.function(observation, **options))
            except Exception as error:
                raise InputError(
                    f"--baseline {self.name}: {place(index)}: it raised {describe_exception(error)}"
                ) from None
        if labelled and isinstance(answers[0], str):
            spec = labelled
        return stored_actions(answers, spec, lambda index: f"--baseline {self.name}: {place(index)}")


@dataclass(frozen=True)
class OtherRun:
    name: str
    run: SavedRun


Baseline = Constant | Column | Function | OtherRun
GivenBaseline = str | os.PathLike[str] | Callable[..., Any]


def parse_baseline(given: GivenBaseline, open_other: Callable[[Path], SavedRun]) -> Baseline:
    if callable(given):
        return Function(getattr(given, "__name__", type(given).__name__), given)
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"A baseline is a text, a run's folder or a function, not {given!r:.100}.")
    text = os.fspath(given)
    kind, _, value = text.partition("=")
    # The folder of a sweep's run has an equals sign in its name.
    if is_run(Path(text).expanduser()) or url_of(text):
        return OtherRun(text, open_other(Path(text)))
    if kind == "action" and value:
        return Constant(text, value)
    if kind == "column" and value:
        is_list = value.startswith("[") and value.endswith("]")
        return Column(text, [name.strip() for name in value[1:-1].split(",")] if is_list else [value])
    if ":" in text:
        return Function(text, load_callable(text, "--baseline"))
    raise InputError(
        f"--baseline {text}: is no run folder. Give one, or action=LABEL, column=NAME or file.py:function."
    )


def stored_actions(answers: Sequence[Any], spec: ActionSpec, place: Callable[[int], str]) -> np.ndarray:
    """Returns actions in the log's or the env's own terms as indices, or as flat vectors."""
    if spec.discrete:
        texts = [_action_text(answer) for answer in answers]
        distinct, text_of_answer = np.unique(texts, return_inverse=True)
        indices = indices_among(distinct.tolist(), spec.names)[text_of_answer]
        if (indices < 0).any():
            index = int(np.argmin(indices))
            raise InputError(
                f"{place(index)}: {texts[index]!r:.60} is not among the actions {listing(spec.names)}."
            )
        return indices
    (elements,) = spec.field.shape
    vectors = np.full((len(answers), elements), np.nan)
    for index, answer in enumerate(answers):
        try:
            vectors[index] = _flat_action(answer, spec)
        except (TypeError, ValueError, LookupError):
            break
    is_valid = np.isfinite(vectors).all(1)
    for values, element in zip(vectors.T, spec.element_specs[: len(spec.counts)], strict=False):
        is_valid &= element.includes(values)
    if not is_valid.all():
        index = int(is_valid.argmin())
        wanted = "a number" if elements == 1 else f"a list of {elements} numbers"
        if spec.parts or spec.counts:
            wanted = f"one of the {describe_actions(spec)}"
        raise InputError(f"{place(index)}: {answers[index]!r:.60} is no action, which is {wanted}.")
    return spec.stored_values(vectors)


def _flat_action(answer: Any, spec: ActionSpec) -> np.ndarray:
    """A function gives a composite action by its parts, and a table's columns give that of a Box as one array."""
    if spec.parts and not (spec.continuous and isinstance(answer, np.ndarray)):
        parts = [functools.reduce(operator.getitem, part.path, answer) for part in spec.parts]
        return spec.join([np.asarray(values, float)[None] for values in parts])[0]
    return np.asarray(answer, float).reshape(spec.elements)


def require_legal(
    actions: np.ndarray, masks: np.ndarray | None, spec: ActionSpec, place: Callable[[int], str]
) -> None:
    """Raises an InputError if an action makes a choice that its mask rules out."""
    if masks is None or spec.continuous:
        return
    choices = spec.mask_places(actions)
    is_legal = np.take_along_axis(masks, choices, axis=1)
    if not is_legal.all():
        index, element = np.argwhere(~is_legal)[0]
        others = (~is_legal).any(axis=1).sum() - 1
        raise InputError(
            f"{place(index)}: {spec.names[choices[index, element]]!r} is not allowed there, nor in {others:,} "
            "more of its decisions. A baseline has to obey the same rules as the policy."
        )


def _action_text(answer: Any) -> str:
    if isinstance(answer, np.ndarray | np.generic) and answer.size == 1:
        answer = answer.item()
    is_whole = isinstance(answer, bool) or (isinstance(answer, float) and answer.is_integer())
    return str(int(answer) if is_whole else answer)
