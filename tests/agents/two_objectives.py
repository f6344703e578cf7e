"""An agent in one file: a critic learns Q by expected SARSA, and every other update an actor follows it."""

import tensorflow as tf

from hvd_rl.agents.agent import Agent, Loss, Objective
from hvd_rl.config.agent_settings import QHeadSettings
from hvd_rl.networks.heads.policy_heads import PolicyHead
from hvd_rl.networks.heads.q_head import QHead
from hvd_rl.networks.masking import of_action
from hvd_rl.specs.rows import Column


class ActorAndCritic(Agent):
    class Settings(QHeadSettings, Agent.Settings):
        actor_period: int = 2

    has_target = True
    defaults = {"agent.n_step": 1, "agent.dueling": False}  # noqa: RUF012
    columns = {"log_prob": Column((), "float32")}  # noqa: RUF012

    def shared_layers(self, torso, hidden):
        return 0

    def heads(self, widths, action):
        return {
            "q": QHead(self.settings, widths, action.count),
            "policy": PolicyHead([*widths, action.count]),
        }

    def objectives(self, network, optimizer):
        slower = optimizer.model_copy(
            update={"name": "rmsprop", "learning_rate": optimizer.learning_rate / 2}
        )
        return [
            Objective(self.critic_loss, network.heads["q"].weights, optimizer, name="critic"),
            Objective(
                self.actor_loss,
                network.heads["policy"].weights,
                slower,
                period=self.settings.actor_period,
                name="actor",
            ),
        ]

    def critic_loss(self, networks, batch, key):
        target = batch.reward + batch.discount * expected_q(networks.target(batch.next_observation))
        error = target - of_action(networks.online(batch.observation).q, batch.action)
        return Loss(tf.square(error), tf.abs(error), {"acted_probability": tf.exp(batch.log_prob)})

    def actor_loss(self, networks, batch, key):
        losses = -expected_q(networks.online(batch.observation))
        return Loss(losses, losses, {})


def expected_q(values):
    return tf.reduce_sum(tf.nn.softmax(values.policy) * values.q, axis=-1)
