"""Each week an overdue account gets one treatment, until it pays or is sold after 20 weeks.

Contacts tire a debtor, not every treatment is always allowed, and the column `region` has no effect.
"""

import numpy as np

from problems.problem import GAMMA, Columns, Outcome, Problem

WAIT, SMS, CALL, PLAN, SETTLE, LEGAL = range(6)
REGIONS = np.array(["North", "South", "East", "West"])
_LAST_WEEK = 19
_SHAPE = (_LAST_WEEK + 1, 3, 3, 2, 10, 4, 2)
_overdue, _segment, _product, _has_phone, _size, _contacts, _on_plan = np.indices(_SHAPE).reshape(7, -1)
_balance = np.geomspace(150, 9000, 10).round(2)[_size]


def _chances_of_payment() -> np.ndarray:
    unprompted = np.array([0.11, 0.06, 0.03])[_segment] * np.array([1, 0.9, 1.2])[_product]
    unprompted *= np.exp(-_overdue / 11) * np.where(_on_plan, np.array([1, 1.7, 2.2])[_segment], 1)
    attention = np.array([1, 0.55, 0.1, -0.35])[_contacts]
    chances = np.empty((len(unprompted), 6))
    chances[:, WAIT] = unprompted
    chances[:, SMS] = unprompted * (1 + 0.45 * attention * np.array([1.3, 1, 0.4])[_segment])
    chances[:, CALL] = unprompted * (1 + 1.1 * attention)
    chances[:, PLAN] = unprompted * 0.8
    chances[:, SETTLE] = unprompted + np.array([0.10, 0.13, 0.15])[_segment]
    chances[:, LEGAL] = np.array([0.09, 0.11, 0.24])[_product]
    return chances


def _next_states() -> np.ndarray:
    later = np.minimum(_overdue + 1, _LAST_WEEK)[:, None]
    contacts = (_contacts[:, None] + [-1, 1, 1, 0, 1, 1]).clip(0, 3)
    on_plan = _on_plan[:, None] | (np.arange(6) == PLAN)
    unchanged = (part[:, None] for part in (_segment, _product, _has_phone, _size))
    return np.ravel_multi_index((later, *unchanged, contacts, on_plan), _SHAPE)


def _allowed() -> np.ndarray:
    allowed = np.ones((len(_balance), 6), bool)
    allowed[:, CALL] = _has_phone
    allowed[:, PLAN] = _on_plan == 0
    allowed[:, SETTLE] = _overdue >= 4
    allowed[:, LEGAL] = _overdue >= 8
    return allowed


def _start() -> np.ndarray:
    sizes = np.array([1, 9, 36, 84, 126, 126, 84, 36, 9, 1]) / 512
    mix = np.array([0.3, 0.4, 0.3])[_segment] * np.array([0.55, 0.3, 0.15])[_product]
    is_new = (_overdue == 0) & (_contacts == 0) & (_on_plan == 0)
    return is_new * mix * np.where(_has_phone, 0.75, 0.25) * sizes[_size]


def _rule() -> np.ndarray:
    rule = np.where(_contacts < 2, SMS, WAIT)  # each later line overrides the earlier ones
    rule[(_overdue >= 3) & (_has_phone == 1) & (_contacts < 3)] = CALL
    rule[(_overdue >= 8) & (_on_plan == 0)] = PLAN
    rule[_overdue >= 17] = SETTLE
    rule[(_overdue >= 15) & (_balance > 2000)] = LEGAL
    return rule


_PAYS = _chances_of_payment()
_NEXT = _next_states()
_COSTS = np.array([0, 0.5, 14, 30, 10, 320])
_PAYMENT = np.outer(_balance * np.where(_on_plan, 0.93, 1), [1, 1, 1, 1, 0.6, 0.9])
_IS_SOLD = _overdue == _LAST_WEEK
_SALE = 0.08 * _balance * _IS_SOLD


class DebtCollection(Problem):
    name = "collections"
    episodes = 5000
    weeks = 52
    actions = np.array(["wait", "sms", "call", "payment plan", "settle 60%", "legal"])
    start = _start()
    allowed = _allowed()
    rule = _rule()
    noise = (0.2, 0.01, 0.05)

    def q_values(self, values: np.ndarray) -> np.ndarray:
        unpaid = np.where(_IS_SOLD[:, None], _SALE[:, None], GAMMA * values[_NEXT])
        return _PAYS * _PAYMENT + (1 - _PAYS) * unpaid - _COSTS

    def step(self, states: np.ndarray, actions: np.ndarray, generator: np.random.Generator) -> Outcome:
        paid = generator.random(len(states)) < _PAYS[states, actions]
        cash = np.where(paid, _PAYMENT[states, actions], _SALE[states]) - _COSTS[actions]
        return Outcome(cash, paid | _IS_SOLD[states], _NEXT[states, actions])

    def readings(self, states: np.ndarray, generator: np.random.Generator) -> Columns:
        masks, mask_of_row = np.unique(_allowed()[states], axis=0, return_inverse=True)
        return {
            "region": generator.choice(REGIONS, len(states)),
            "weeks_overdue": _overdue[states] + 1,
            "segment": np.array(["prime", "near-prime", "subprime"])[_segment[states]],
            "product": np.array(["card", "loan", "auto"])[_product[states]],
            "phone_consent": np.where(_has_phone[states], "yes", "no"),
            "balance": _balance[states],
            "recent_contacts": _contacts[states],
            "on_plan": _on_plan[states],
            "allowed": np.array(["|".join(self.actions[mask]) for mask in masks])[mask_of_row],
        }

    def log(self, kind: str, seed: int) -> Columns:
        columns = super().log(kind, seed)
        region_of_account = np.random.default_rng([seed, 1]).choice(REGIONS, self.episodes)
        return columns | {"region": region_of_account[columns["episode"]]}
