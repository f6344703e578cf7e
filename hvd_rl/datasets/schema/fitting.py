"""Whether the values of a column, or of an array, fit the role that its name suggests."""

import re

import numpy as np

from hvd_rl.datasets.notes import Notes
from hvd_rl.datasets.schema.clues.propensities import are_propensities
from hvd_rl.datasets.schema.evidence import Role
from hvd_rl.datasets.schema.roles import Roles
from hvd_rl.datasets.schema.usual_names import is_usual_name
from hvd_rl.datasets.tables.column_names import name_key

_FIRST = 0
LAST_STEP_TYPE = 2
_LEAST_DISCOUNT = 0.8
_ANY_PROBABILITY = ("probability", "prob", "probs", "p")
_GOES_ON = ("alive", "active", "isalive", "isactive", "running", "ongoing", "retained", "survived")
_COST_WORD = re.compile(r"(^|[^a-z])(costs?|loss(es)?|penalty|penalties|regret|expenses?)([^a-z]|$)")
_GAIN_WORD = re.compile(r"neg|minus|net|after|less|sav|avoid|reduc|profit|revenue|reward|gain|weight")


def fits(role: Role, values: np.ndarray) -> bool:
    """Returns whether these numbers, one for each row and NaN for a blank, may have this role."""
    known = values[~np.isnan(values)]
    if not len(known):
        return False
    match role:
        case Role.EPISODE | Role.STEP:
            return bool((known == np.floor(known)).all())
        case Role.TERMINATED | Role.TRUNCATED | Role.DONE:
            return bool(np.isin(known, (0, 1)).all())
        case Role.EPISODE_START:
            return bool(np.isin(known, (0, 1)).all() and values[0] == 1 and known.mean() <= 0.5)
        case Role.CONTINUES:
            others = known[known != 0]
            return bool(((others >= _LEAST_DISCOUNT) & (others <= 1) & (others == others[:1])).all())
        case Role.STEP_TYPE | Role.NEXT_STEP_TYPE:
            after_last = values[1:][values[:-1] == LAST_STEP_TYPE]
            is_cycle = LAST_STEP_TYPE in known and (after_last == _FIRST).all()
            return bool(np.isin(known, (0, 1, 2)).all() and is_cycle)
        case _:
            return True


def advice_for_feature(name: str) -> str:
    return f"If it is a feature that is known before the action, set dataset.columns.known_before=[{name}]."


def advice_for_leak(name: str, features_are_chosen: bool) -> str:
    cure = (
        "take it out of dataset.columns.features"
        if features_are_chosen
        else f"set dataset.columns.ignore=[{name}]"
    )
    return f"A policy must not see what follows its action, so {cure}. {advice_for_feature(name)}"


def is_negated_flag(name: str) -> bool:
    """Returns whether the name says that the task goes on. A `discount` or a `mask` may be something else."""
    return name_key(name).startswith(("not", "non"))


def is_log_propensity(name: str) -> bool:
    return bool(re.search(r"logp(rob|ropensit|$)", name_key(name)))


def holds_propensities(
    name: str, values: np.ndarray, actions: np.ndarray | None, place: str, notes: Notes
) -> bool:
    """Returns whether a column with one of the further names of a propensity is one.

    `actions` is None for quantities, whose propensities are densities.
    """
    if is_log_propensity(name):
        return bool(actions is None or not (values > 1e-4).any())
    if name_key(name) not in _ANY_PROBABILITY:
        return bool(not (values < 0).any() and (actions is None or not (values > 1.01).any()))
    verdict = False if actions is None else are_propensities(values, actions)
    if verdict is None and name_key(name) != "p":
        notes.doubt(
            f"{place}: `{name}` may be the probability with which the logged action was taken. If so, set "
            f"dataset.columns.propensity={name}. {advice_for_feature(name)}"
        )
    return bool(verdict)


def is_named_like_cost(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_COST_WORD.search(words)) and not _GAIN_WORD.search(words)


def advice_for_reward(names: list[str]) -> str:
    """Returns how to name the reward of a log that has these columns, and none with a usual name for it."""
    cost = next(filter(is_named_like_cost, names), None)
    advice = "Name it with dataset.columns.reward"
    return (
        f"{advice}, or set dataset.columns.cost={cost} if that is to be kept low." if cost else f"{advice}."
    )


def check_reward_is_no_cost(roles: Roles, rewards: np.ndarray, place: str, notes: Notes) -> None:
    name = roles.column(Role.REWARD)
    if name and is_named_like_cost(name) and (rewards > 0).sum() > (rewards < 0).sum():
        notes.doubt(
            f"{place}: dataset.columns.reward names `{name}`, and a policy would make that as high as it can. "
            f"Set dataset.columns.cost={name} in its place. If more of it really is better, rename the column."
        )


def check_flag_is_no_opposite(roles: Roles, values: np.ndarray, place: str, notes: Notes) -> None:
    """Doubts a flag of terminations whose name, and whose many ones, say that it means the opposite."""
    name = roles[Role.TERMINATED]
    says_goes_on = is_usual_name(name, Role.CONTINUES) or name_key(name) in _GOES_ON
    if says_goes_on and (values > 0).sum() > (values == 0).sum():
        notes.doubt(
            f"{place}: dataset.columns.terminated names `{name}`, which is 0 where the task ends. "
            f"Set dataset.columns.continues={name} in its place."
        )
