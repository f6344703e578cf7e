"""`cluster.replicas`: the devices of one process make the updates of one rank."""

import json

import numpy as np
import pytest

import hvd_rl
from hvd_rl.cluster.devices import Placement
from hvd_rl.runs.array_files import unpack
from hvd_rl.training.device_plan import DevicePlan
from tests.programs.own_batch import AUXILIARY, own
from tests.support.agents import AGENTS, BOX_AGENTS, BOX_OFFLINE, OFFLINE
from tests.support.box_envs import HIGH, LOW, TwoKnobs
from tests.support.envs import TwoRooms
from tests.support.jobs import (
    PROGRAMS,
    QUICK,
    TINY,
    run,
    run_script,
    summary_of,
    the_error,
    train,
    train_each,
)
from tests.support.logs import write_log
from tests.support.marks import slow
from tests.support.memory import memory_env

EAGER = "train.eager=true"
# With this epsilon a step is proportional to the gradient; the usual one would hide its scale.
PLAIN_STEPS = ["optimizer.name=adam", "optimizer.epsilon=1", "optimizer.learning_rate=0.1"]
FEW_WEIGHTS = ["agent.hidden_units=[8]", "agent.dueling=false", "agent.layer_norm=false"]
BRIEF = [*PLAIN_STEPS, "agent.hidden_units=[8]", "agent.target_period_updates=2"]
EVERY_AGENT = AGENTS | {f"{name} with Box actions": agent for name, agent in BOX_AGENTS.items()}


def agent(name, *more, way="uneven"):
    preset, overrides = EVERY_AGENT[name]
    return [way, preset, [*overrides, *BRIEF, *more]]


def dqn(*more, way="uneven"):
    return [way, "cartpole", [*BRIEF, *FEW_WEIGHTS, *more]]


def optimizer(name, **options):
    return f"optimizer.name={name}", f"optimizer.kwargs={json.dumps(options)}"


USUAL_LAYERS = own("network", "usual_layers")
NOISY_IQN = "iqn", *FEW_WEIGHTS, "agent.noisy=true", "optimizer.max_gradient_norm=0.05"
QUICK_CASES = {
    "iqn with noisy layers": agent(*NOISY_IQN, EAGER),
}
COMPILED = {
    "iqn with noisy layers": agent(*NOISY_IQN),
    "td3_bc": agent("td3_bc with Box actions", *FEW_WEIGHTS, "agent.q_weight=2.5"),
}
OWN_CODE = {
    "usual layers": dqn(*USUAL_LAYERS),
    "the auxiliary example": dqn(*AUXILIARY, EAGER),
    "a layer with running statistics": dqn(*own("network", "running_centre"), EAGER),
    "attention with dropout": dqn(*own("network", "attention"), EAGER),
    "a loss with the job's mean": dqn(*own("loss", "centred", job_wide=True), EAGER),
    "a loss with its own mean": dqn(*own("loss", "centred", job_wide=False), EAGER),
    "a loss with layers": dqn(*own("loss", "Regression", rate=0.5, l2=0.1), EAGER),
    "a frozen teacher": dqn(*own("loss", "taught", frozen=True)),
    "an agent's head": dqn(*own("name", "NormalizedHead"), EAGER),
    "weight decay": dqn(*optimizer("adamw", weight_decay=0.1, use_ema=True)),
    "radam": dqn(*optimizer("radam"), EAGER),
    "nadam": dqn(*optimizer("nadam"), EAGER),
    "rmsprop": dqn(*optimizer("rmsprop"), EAGER),
}
AS_ON_A_TPU = {
    "iqn": agent("iqn", EAGER, way="equal"),
    "sac": agent("sac with Box actions", EAGER, way="equal"),
    "usual layers": dqn(*USUAL_LAYERS, way="equal"),
    "a layer with running statistics": dqn(*own("network", "running_centre"), EAGER, way="equal"),
}


@pytest.mark.parametrize(
    "cases",
    [QUICK_CASES, slow(COMPILED), slow(OWN_CODE), slow(AS_ON_A_TPU)],
    ids=["quick", "compiled", "own code", "as on a TPU"],
)
def test_eight_replicas_give_the_updates_and_priorities_of_one(cases):
    for name, (one, eight) in run_script("replicated.py", json.dumps(cases), ranks=1, seconds=1800).items():
        assert (eight["devices"], eight["copies_equal"]) == ([8], True), name
        learned = [part for key, part in one["change"].items() if key.startswith(("online", "loss"))]
        assert max(np.abs(part).max() for part in learned) > 1e-4, name
        assert list(eight["change"]) == list(one["change"]), name
        for key, change in one["change"].items():
            np.testing.assert_allclose(eight["change"][key], change, 1e-4, 2e-6, err_msg=f"{name}: {key}")
        np.testing.assert_allclose(eight["priorities"], one["priorities"], 1e-4, 1e-5, err_msg=name)
        assert eight["metrics"] == pytest.approx(one["metrics"], rel=1e-4, abs=1e-5), name
        mixes_samples = "running statistics" in name or "its own mean" in name
        assert len(eight["warnings"]) == (1 if mixes_samples else 0), name
        assert all("computes the whole batch" in text for text in eight["warnings"]), name


@pytest.mark.slow
def test_a_stop_max_kl_and_a_loss_that_is_not_finite_halt_replicas_where_they_halt_one_rank():
    cases = {name: ["halting", name, []] for name in ("dqn", "ppo")}
    results = run_script("replicated.py", json.dumps(cases), ranks=1)
    for one, eight in results.values():
        for (*flags, numbers), (*flags_of_one, numbers_of_one) in zip(eight, one, strict=True):
            assert flags == ["the loss on replica 7" if flag == "the loss" else flag for flag in flags_of_one]
            np.testing.assert_allclose(numbers, numbers_of_one, rtol=1e-3, atol=1e-5)
    assert [chunk[0] for chunk in results["dqn"][1]] == [3, 2, 1, 3, 2]
    assert [chunk[0] for chunk in results["ppo"][1]] == [3, 2, 3]


def latest_state(folder):
    return unpack(max(folder.glob("checkpoints/*/learner.npz")).read_bytes())


def assert_same_state(folder, other):
    state, expected = latest_state(folder), latest_state(other)
    assert list(state) == list(expected)
    for key in expected:
        np.testing.assert_allclose(state[key], expected[key], 1e-4, 2e-6, err_msg=f"{folder.name}: {key}")


@pytest.mark.slow
def test_every_agent_trains_on_eight_replicas_to_the_weights_of_one_rank(tmp_path):
    """With batches that eight do not divide. Eagerly, since compiling for each device takes most of the time."""
    write_log(tmp_path / "rooms", TwoRooms(), 30)
    write_log(tmp_path / "knobs", TwoKnobs(), 30, lambda room, episode, draw: draw.uniform(LOW, HIGH))
    runs = []
    for name, (preset, overrides) in EVERY_AGENT.items():
        box = "Box" in name
        config = hvd_rl.load_config(preset, overrides)
        if name.split()[0] in (BOX_OFFLINE if box else OFFLINE):
            length = [f"dataset.path={tmp_path / ('knobs' if box else 'rooms')}", "train.updates=8"]
            length += ["train.batch_size=30"]
        elif preset.startswith("cartpole-"):
            length = ["train.env_steps=240"]
        else:
            length = [f"train.env_steps={config.train.warmup_env_steps + 8}", "train.batch_size=30"]
        settings = [*overrides, *BRIEF, *length, EAGER, "evaluation.episodes=0", "cluster.threads=1"]
        runs += [(preset, [*settings, f"cluster.replicas={n}"], tmp_path / f"{name} {n}") for n in (8, 1)]
    summaries = train_each(runs, 1, 3600, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [(summary["replicas"], summary["updates"]) for summary in summaries] == [(8, 8), (1, 8)] * len(
        EVERY_AGENT
    )
    for name in EVERY_AGENT:
        assert_same_state(tmp_path / f"{name} 8", tmp_path / f"{name} 1")


@pytest.mark.slow
def test_recurrent_agents_train_on_eight_replicas_to_the_weights_of_one_rank(tmp_path):
    """Nine sequences to a batch."""
    write_log(tmp_path / "knobs", TwoKnobs(), 30, lambda room, episode, draw: draw.uniform(LOW, HIGH))
    online = [*memory_env("Noise"), "actors.envs=9", "train.round_env_steps=36", "train.env_steps=72"]
    replay = [*online, "train.warmup_env_steps=64", "train.updates_per_env_step=0.5", "agent.burn_in_steps=2"]
    offline = [f"dataset.path={tmp_path / 'knobs'}", "train.updates=4", "agent.memory=gru"]
    cases = {
        "r2d2": [*replay, "agent.head=implicit", "agent.atoms=3"],
        "ppo-memory": [*online, "train.epochs=2", EAGER],
        "pqn-memory": [*online, "train.epochs=2", EAGER],
        "offline-td3-bc": [*offline, EAGER],
    }
    sizes = [*BRIEF, *FEW_WEIGHTS, "agent.memory_units=4", "agent.sequence_steps=4", "train.batch_size=36"]
    runs = [
        (
            name,
            [*sizes, *overrides, "evaluation.episodes=0", f"cluster.replicas={n}"],
            tmp_path / f"{name} {n}",
        )
        for name, overrides in cases.items()
        for n in (8, 1)
    ]
    summaries = train_each(runs, 1, 3600, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [(summary["replicas"], summary["updates"]) for summary in summaries] == [(8, 4), (1, 4)] * len(
        cases
    )
    for name in cases:
        assert_same_state(tmp_path / f"{name} 8", tmp_path / f"{name} 1")


PRIORITIZED = [
    *QUICK,
    *PLAIN_STEPS,
    *FEW_WEIGHTS,
    "replay.prioritized=true",
    "agent.standardize=true",
    "cluster.threads=1",
]


@pytest.mark.slow
def test_the_command_trains_on_two_replicas_as_on_one_rank(tmp_path):
    settings = [*PRIORITIZED, "train.env_steps=512", "train.batch_size=33", "evaluation.episodes=0"]
    job = run("train", "cartpole", *settings, "cluster.replicas=2", "--run", tmp_path / "two")
    assert "2 replicas share each batch, on logical CPUs" in job.err
    assert "warning" not in job.err
    assert train(tmp_path / "one", *settings)["updates"] == summary_of(tmp_path / "two")["updates"] == 16
    assert_same_state(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_an_offline_run_that_moves_between_replicas_and_one_rank_ends_as_if_it_had_stayed(tmp_path):
    write_log(tmp_path / "log", TwoRooms(), 30)
    preset, overrides = AGENTS["cql"]
    settings = [*overrides, *BRIEF, f"dataset.path={tmp_path / 'log'}", "evaluation.episodes=0"]
    stages = [[f"cluster.replicas={n}", f"train.updates={end}"] for n, end in [(3, 5), (1, 10), (2, 15)]]
    runs = [(preset, [*settings, *stage], tmp_path / "moved") for stage in stages]
    summaries = train_each(runs, 1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [summary["resumed_from_updates"] for summary in summaries] == [0, 5, 10]
    train(tmp_path / "stayed", *settings, "train.updates=15", preset=preset)
    assert_same_state(tmp_path / "moved", tmp_path / "stayed")


@pytest.mark.slow
def test_a_run_moves_from_ranks_to_replicas_and_back_with_its_replay(tmp_path):
    for stage, (ranks, replicas) in enumerate([(2, 1), (1, 3), (2, 1)]):
        settings = f"train.env_steps={512 * (stage + 1)}", f"cluster.replicas={replicas}"
        run("train", "cartpole", *PRIORITIZED, *settings, "--run", tmp_path, ranks=ranks)
        summary = summary_of(tmp_path)
        assert (summary["world_size"], summary["replicas"]) == (ranks, replicas)
        assert (summary["updates"], summary["replay_restored"]) == (32 * stage + 16, 512 * stage)
        assert len(set(summary["weights_sha256"])) == 1
        assert latest_state(tmp_path)["optimizer_0/iteration"] == summary["updates"]


@pytest.mark.slow
def test_cartpole_is_solved_on_eight_replicas(tmp_path):
    run("train", "cartpole", "cluster.replicas=8", "--run", tmp_path, seconds=1800)
    assert summary_of(tmp_path)["eval_return"] >= 475


WITHOUT_A_SUM = """
from hvd_rl.cli.main import main
from hvd_rl.learner import mirrored
mirrored._ReplicaSum._total = lambda self, tensor: tensor
main()
"""


@pytest.mark.slow
def test_doctor_trains_on_replicas_and_fails_those_that_do_not_sum(tmp_path):
    def training(job):
        findings = json.loads(job.out)["findings"]
        return next(finding["text"] for finding in findings if finding["check"] == "training")

    arguments = "doctor", "--replicas", "3", "--json", "--run", tmp_path
    assert "learned the known answer; 3 replicas share each batch" in training(run(*arguments))
    broken = run("-c", WITHOUT_A_SUM, *arguments, program="python", status=1)
    assert "the replicas' weights differ" in training(broken)


EARLY_LAYER = """
import keras

LINE = keras.layers.Dense(1, name="line")
LINE.build((None, 4))


class Loss(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.line = LINE

    def call(self, networks, batch, key):
        return networks.agent_loss(batch, key).losses + self.line(batch.observation)[:, 0] ** 2
"""


@pytest.mark.slow
def test_weights_that_were_made_before_training_cannot_learn_on_replicas(tmp_path):
    (tmp_path / "early.py").write_text(EARLY_LAYER)
    cases = {"early": dqn(f"agent.loss={tmp_path / 'early.py'}:Loss", EAGER)}
    job = run(PROGRAMS / "replicated.py", json.dumps(cases), program="python", status=1)
    assert "learns weights that were made before training, such as line/kernel" in job.err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.replicas=0", "cluster.replicas: should be greater than or equal to 1"),
        ("optimizer.kwargs={use_ema: true, ema_overwrite_frequency: 2}", "ema_overwrite_frequency does not"),
    ],
)
def test_settings_that_replicas_cannot_have_are_refused(override, message):
    with pytest.raises(hvd_rl.InputError, match=message):
        hvd_rl.load_config("cartpole", ["cluster.replicas=2", override])


def test_replicas_are_refused_under_a_launcher_before_anything_is_written(tmp_path):
    as_rank = {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}
    job = run("train", "cartpole", "cluster.replicas=2", "--run", tmp_path / "run", env=as_rank, status=2)
    assert "cluster.replicas: replicas share one process, and horovodrun started 2" in the_error(job)
    assert not (tmp_path / "run").exists()


def test_fewer_sequences_than_replicas_are_refused():
    plan = DevicePlan(Placement("/CPU:0", "CPU", 1, replicas=("/CPU:0", "/CPU:1", "/CPU:2")))
    with pytest.raises(hvd_rl.InputError, match="2 sequences of 32 steps cannot be shared among 3 replicas"):
        plan.require_shareable_batch(hvd_rl.load_config("r2d2"), 2, 32)


def test_a_process_that_has_used_tensorflow_is_told_that_it_has_too_few_devices(tmp_path):
    with pytest.raises(hvd_rl.InputError, match="has already set TensorFlow up with 1 logical CPU"):
        train(tmp_path, *TINY, "cluster.replicas=2")


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("GPU", ["cluster.replicas=8"], "8 replicas need a device each, and TensorFlow sees 4 GPUs"),
        ("TPU", ["cluster.replicas=8"], "TensorFlow sees 4 TPU cores. Use at most 4"),
        ("GPU", ["train.batch_size=3"], "train.batch_size: 3 samples cannot be shared among 4 replicas"),
        ("TPU", ["train.batch_size=30"], "30 samples are no multiple of cluster.replicas, which is 4"),
        ("TPU", [EAGER], "train.eager: a TPU runs only compiled code"),
    ],
)
def test_what_four_devices_cannot_do_is_refused(kind, overrides, message):
    first, devices = "/GPU:0" if kind == "GPU" else "/CPU:0", tuple(f"/{kind}:{i}" for i in range(4))
    plan = DevicePlan(Placement(first, kind, 1, replicas=devices))
    config = hvd_rl.load_config("cartpole", ["cluster.replicas=4", *overrides])
    with pytest.raises(hvd_rl.InputError, match=message):
        plan.require_wanted_devices(config)
        plan.require_shareable_batch(config, config.train.batch_size)
