"""Q-values with a branch for each choice, worked by hand."""

import numpy as np
import pytest
import tensorflow as tf

from hvd_rl.config.agent_settings import QHeadSettings
from hvd_rl.networks.branches import Branches
from hvd_rl.networks.outputs import Values
from hvd_rl.networks.td_losses import Target, scalar_td
from hvd_rl.specs.spaces import ActionSpec

BRANCHES = Branches(ActionSpec(5, shape=(2,), counts=(3, 2), starts=(0, 0)))
# Both branches have a level of 10. The advantages are -2, 3 and -1, and then 4 and -4.
Q = tf.constant([[8.0, 13.0, 9.0, 14.0, 6.0]])
ALL = tf.ones((1, 5), bool)


def test_the_best_action_is_each_branchs_best_legal_choice():
    assert BRANCHES.best_action(Q, ALL).numpy().tolist() == [[1, 0]]
    assert BRANCHES.best_action(Q, tf.constant([[True, False, True, False, True]])).numpy().tolist() == [
        [2, 1]
    ]


def test_a_branch_without_legal_choices_never_takes_its_padding():
    assert BRANCHES.best_action(-Q, ~ALL).numpy().tolist() == [[0, 1]]


def test_an_actions_value_is_the_level_plus_its_advantages():
    assert BRANCHES.value(Q, BRANCHES.one_hot(tf.constant([[2, 0]]))).numpy() == pytest.approx([10 - 1 + 4])
    beside_the_best = BRANCHES.beside(Q, tf.constant([[1, 0]]))
    assert beside_the_best.numpy() == pytest.approx(np.array([[12, 17, 13, 17, 9]]))


def test_every_branch_has_the_td_error_of_the_whole_action():
    values = Values(Q, Q[:, :, None])
    target = Target(tf.constant([1.0]), tf.constant([0.5]), values, BRANCHES.one_hot(tf.constant([[1, 0]])))
    settings = QHeadSettings()
    folded = BRANCHES.folded_loss_inputs(values, tf.constant([[0, 1]]), ALL, target, settings)
    errors = scalar_td(folded.values, folded.action, folded.target, settings).priorities
    assert errors.numpy() == pytest.approx([1 + 0.5 * 17 - (10 - 2 - 4)] * 2)
