"""Every agent, set up for the TwoRooms env, or with Box actions for TwoKnobs."""

from tests.support.jobs import SUPPORT, factory

_COMMON = [
    *factory("TwoRooms"),
    *(
        "agent.gamma=0.5",
        "agent.hidden_units=[32]",
        "agent.value_min=0",
        "agent.value_max=2",
        "agent.atoms=9",
    ),
    *("optimizer.learning_rate=0.01", "optimizer.schedule=linear", "evaluation.episodes=2", "actors.envs=6"),
    *("exploration.initial_epsilon=1", "exploration.final_epsilon=1", "agent.target_period_updates=20"),
]
_REPLAY = [
    *("agent.n_step=1", "train.env_steps=900", "train.warmup_env_steps=300", "train.updates_per_env_step=1"),
    *("train.batch_size=32", "train.round_env_steps=150"),
]
_ROLLOUTS = ["train.env_steps=3600", "train.round_env_steps=120", "train.batch_size=60", "train.epochs=2"]
ONLINE = {
    **{
        name: ("cartpole", [*_COMMON, *_REPLAY])
        for name in ("dqn", "c51", "qr_dqn", "iqn", "rem", "munchausen", "rainbow", "btr")
    },
    "bbf": (
        "cartpole",
        [
            *_COMMON,
            *_REPLAY,
            "agent.reset_period_updates=200",
            "agent.target_step=1",
            "agent.prediction_steps=2",
        ],
    ),
    "pqn": ("cartpole-pqn", [*_COMMON, *_ROLLOUTS, "agent.trace_lambda=0"]),
    "ppo": ("cartpole-ppo", [*_COMMON, *_ROLLOUTS]),
    "impala": ("cartpole-impala", [*_COMMON, *_ROLLOUTS]),
}
_BRIEFLY_OFFLINE = [
    "train.updates=600",
    "optimizer.decay_updates=600",
    "train.batch_size=32",
    "agent.target_step=1",
]
OFFLINE = {
    name: ("offline", [*_COMMON, *_BRIEFLY_OFFLINE, *more])
    for name, more in [
        ("cql", ["agent.cql_weight=0.01"]),
        ("brq", []),
        ("bcq", []),
        ("bc", []),
        ("iql", ["agent.expectile=0.99", "agent.target_step=1"]),
    ]
}
AGENTS = {
    name: (preset, [*more, f"agent.name={name}"]) for name, (preset, more) in (ONLINE | OFFLINE).items()
}


def knobs(env="TwoKnobs"):
    return [f"env.factory={SUPPORT / 'box_envs.py'}:{env}", "actors.processes=1"]


_BOX = [
    *knobs(),
    *("agent.gamma=0.5", "agent.hidden_units=[32,32]", "agent.target_step=0.1", "train.batch_size=64"),
    *("optimizer.learning_rate=0.005", "optimizer.schedule=linear", "evaluation.episodes=2"),
]
_BOX_REPLAY = [
    "train.env_steps=1200",
    "train.warmup_env_steps=400",
    "train.round_env_steps=100",
    "replay.capacity=2000",
]
BOX_ONLINE = {
    "sac": ("sac", [*_BOX, *_BOX_REPLAY, "agent.target_entropy=-4"]),
    "td3": ("td3", [*_BOX, *_BOX_REPLAY, "agent.target_noise=0.05"]),
}
BOX_OFFLINE = {
    name: ("offline-continuous", [f"agent.name={name}", *_BOX, "train.updates=800", *more])
    for name, more in [
        ("td3_bc", ["agent.q_weight=100", "agent.target_noise=0.05"]),
        ("iql", ["agent.expectile=0.95"]),
        ("rebrac", ["agent.actor_penalty=0.01", "agent.critic_penalty=0", "agent.target_noise=0.05"]),
        ("bc", []),
    ]
}
BOX_AGENTS = BOX_ONLINE | BOX_OFFLINE
