"""Functions of a state and an action, of which an action's advantage is taken to be a linear combination.

Each has the mean 0 under the behaviour policy. Whatever the state alone does to the rewards can then not be
mistaken for an effect of the action (Robins, 2004).
"""

import numpy as np

from hvd_rl.ope.behaviour_model import Behaviour

_KERNEL_WIDTH = 0.7  # in the behaviour policy's deviations


def action_terms(actions: np.ndarray, behaviour: Behaviour) -> np.ndarray:
    """Returns [steps, terms]: one for each Discrete action, or a slope and a curvature for each element of a Box."""
    distance = actions - behaviour.mean
    if behaviour.deviation is None:
        return distance
    unit = np.sqrt(np.mean(np.square(behaviour.deviation), axis=0))
    curvature = (np.square(distance) - np.square(behaviour.deviation)) / unit**2
    return np.concatenate([distance / unit, curvature / 2], axis=1)


def policy_terms(actions: np.ndarray, policy: np.ndarray, behaviour: Behaviour) -> np.ndarray:
    """Returns [steps, terms] that say how much the actions resemble those of the policy that is judged.

    A policy has learned where an action pays, and smooth functions of the state would blur that. These terms let
    the regression measure it directly, as the clever covariate of targeted learning does.
    """
    if behaviour.deviation is None:
        usual = np.sum(policy * behaviour.mean, axis=1)
        agreement = np.sum(policy * actions, axis=1) - usual
        return np.stack([agreement, agreement * (1 - usual)], axis=1)
    z_score = (actions - behaviour.mean) / behaviour.deviation
    policy_z_score = (policy - behaviour.mean) / behaviour.deviation
    distance = np.linalg.norm(policy_z_score, axis=1)
    # The action's part along the line from the behaviour policy's mean to the policy's action.
    along = np.sum(z_score * policy_z_score, axis=1) / np.maximum(distance, 1e-6)
    reach = np.minimum(distance, 3)
    spread = 1 + _KERNEL_WIDTH**2
    nearness = np.exp(-0.5 * np.square((along - distance) / _KERNEL_WIDTH))
    usual_nearness = _KERNEL_WIDTH / np.sqrt(spread) * np.exp(-0.5 * np.square(distance) / spread)
    terms = [along * reach, along * np.minimum(distance, 1), (nearness - usual_nearness) * reach]
    return np.stack(terms, axis=1) / 2
