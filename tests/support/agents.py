"""Every agent, set up for the TwoRooms env."""

from tests.support.jobs import factory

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
        for name in ("dqn", "c51", "qr_dqn", "iqn", "rem", "munchausen", "rainbow")
    },
    "pqn": ("cartpole-pqn", [*_COMMON, *_ROLLOUTS, "agent.trace_lambda=0"]),
    "ppo": ("cartpole-ppo", [*_COMMON, *_ROLLOUTS]),
    "impala": ("cartpole-impala", [*_COMMON, *_ROLLOUTS]),
}
OFFLINE = {
    name: ("offline", [*_COMMON, "train.updates=600", "train.batch_size=32", *more])
    for name, more in [("cql", ["agent.cql_weight=0.01"]), ("bcq", []), ("bc", [])]
}
AGENTS = {
    name: (preset, [*more, f"agent.name={name}"]) for name, (preset, more) in (ONLINE | OFFLINE).items()
}
