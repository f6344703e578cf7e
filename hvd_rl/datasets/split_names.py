"""Tells from a split's name, such as `val_unseen`, what its episodes are for."""

import re

_HELD_OUT = {
    "test",
    "testing",
    "validation",
    "valid",
    "val",
    "eval",
    "evaluation",
    "dev",
    "holdout",
    "heldout",
}
_TRAINING = {"train", "training"}


def is_held_out(name: str) -> bool:
    return not _HELD_OUT.isdisjoint(_words(name))


def is_training_split(name: str) -> bool:
    return not _TRAINING.isdisjoint(_words(name)) and not is_held_out(name)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())
