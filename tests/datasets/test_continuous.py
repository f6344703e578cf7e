"""Box actions and the behaviour policy's probabilities, in each format that can hold them."""

import base64
import json
import zlib

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow_datasets as tfds

from hvd_rl import InputError, open_dataset
from hvd_rl.cli import convert, inspect
from tests.datasets.samples import SAMPLES
from tests.datasets.writers import npy, packed, write_gzip, write_hdf5, write_lines

WRITTEN_BY_MINARI = SAMPLES.parent / "continuous"
# One episode of three steps, which is cut short. Step t goes from t to t + 1.
SEEN, REWARDS = np.arange(4, dtype=np.float32)[:, None], [10.0, 20.0, 30.0]
ACTIONS, DENSITIES = np.float32([[0.5, -1], [0.25, 2], [-0.75, 0]]), [0.5, 4, 0.25]
STEPS = [([0], [0.5, -1], 10, [1]), ([1], [0.25, 2], 20, [2]), ([2], [-0.75, 0], 30, [3])]
# The same as four rows, of which the last gives only its observation.
ROWS = {"observations": SEEN, "actions": np.float32([*ACTIONS, [9, 9]]), "rewards": [*REWARDS, 99]}
ROWS |= {"terminals": [0.0] * 4}
LAST = [0, 0, 0, 1]


def steps_of(path, **options):
    steps = list(open_dataset(path, **options).transitions())
    assert not any(step.terminated for step in steps)
    return [(s.observation.tolist(), s.action.tolist(), s.reward, s.next_observation.tolist()) for s in steps]


def propensities_of(dataset):
    return [e.propensities if e.propensities is None else e.propensities.tolist() for e in dataset.episodes()]


def d4rl(folder):
    extras = {
        "timeouts": LAST,
        "infos/qpos": SEEN,
        "metadata/algorithm": "SAC",
        "action_prob": [*DENSITIES, 1],
    }
    write_hdf5(folder / "log.hdf5", ROWS | extras)


def npz(folder):
    pairs = {"obs": SEEN[:3], "next_obs": SEEN[1:], "timeouts": LAST[1:]}
    np.savez(
        folder / "log.npz",
        actions=ACTIONS,
        rewards=REWARDS,
        action_logp=np.log(DENSITIES),
        terminals=[0] * 3,
        **pairs,
    )


def imitation(folder):
    np.savez(folder / "log.npz", obs=SEEN, acts=ACTIONS, rews=REWARDS, indices=[], terminal=[False])


def d3rlpy_1_0(folder):
    arrivals = {"rewards": [0, *REWARDS], "episode_terminals": LAST, "discrete_action": False}
    write_hdf5(folder / "log.h5", ROWS | arrivals)


def d3rlpy_1_1(folder):
    write_hdf5(
        folder / "log.h5", ROWS | {"episode_terminals": LAST, "discrete_action": False, "version": "1.0"}
    )


def d3rlpy_2(folder):
    arrays = {f"{key}_0": ROWS[key] for key in ("observations", "actions", "rewards")}
    write_hdf5(folder / "log.h5", arrays | {"terminated_0": False, "num_episodes": 1})


def dopamine(folder):
    rings = {f"$store$_{key[:-1]}": np.array([*rows, rows[0], rows[0]]) for key, rows in ROWS.items()}
    for name, array in (rings | {"add_count": 4, "invalid_range": [3, 4]}).items():
        write_gzip(folder / f"{name}_ckpt.0.gz", npy(array))


RLLIB = {
    "obs": SEEN[:3].tolist(),
    "new_obs": SEEN[1:].tolist(),
    "actions": ACTIONS.tolist(),
    "rewards": REWARDS,
}
RLLIB |= {"dones": [False] * 3, "action_prob": DENSITIES}


def rllib_batches(folder):
    write_lines(folder / "log.json", [{"type": "SampleBatch"} | RLLIB | {"obs": packed(SEEN[:3])}])


def rllib_rows(folder):
    write_lines(folder / "log.json", pa.table(RLLIB).to_pylist())


def rllib_parquet(folder):
    pq.write_table(pa.table(RLLIB), folder / "log.parquet")


def rllib_episodes(folder):
    def buffer(values):
        return {"data": np.asarray(values).tolist(), "lookback": 0}

    low, high = (base64.b64encode(zlib.compress(npy(np.float32([b, b])))).decode() for b in (-3, 3))
    state = {"id_": "a", "t_started": 0, "t": 3, "is_terminated": False, "is_truncated": True}
    state |= {"observations": buffer(SEEN), "actions": buffer(ACTIONS), "rewards": buffer(REWARDS)}
    state["extra_model_outputs"] = {"action_logp": buffer(np.log(DENSITIES))}
    state["_action_space"] = {"space": "box", "low": low, "high": high, "shape": [2], "dtype": "<f4"}
    pq.write_table(pa.table({"item": [msgpack.packb(state)]}), folder / "log.parquet")


def rlds_without_is_last(folder, feature=None, action=lambda values: values):
    step = {"observation": tfds.features.Tensor(shape=(1,), dtype=np.float32), "reward": np.float32}
    step |= {"action": feature or tfds.features.Tensor(shape=(2,), dtype=np.float32), "is_terminal": np.bool_}
    identity = tfds.core.DatasetIdentity("log", tfds.core.Version("1.0.0"), str(folder), "")
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
    writer = tfds.core.SequentialWriter(tfds.core.DatasetInfo(builder=identity, features=features), 10)
    rows = zip(SEEN, ROWS["actions"], [*REWARDS, 0], strict=True)
    steps = [{"observation": o, "action": action(a), "reward": r, "is_terminal": False} for o, a, r in rows]
    writer.initialize_splits(["train"])
    writer.add_examples({"train": [{"steps": steps}]})
    writer.close_all()


def rlds_with_named_parts(folder):
    feature = {"grip": np.float32, "arm": tfds.features.Tensor(shape=(1,), dtype=np.float32)}
    rlds_without_is_last(folder, feature, lambda values: {"grip": values[1], "arm": values[:1]})


WITH_PROPENSITIES = [d4rl, npz, rllib_batches, rllib_rows, rllib_parquet, rllib_episodes]
OTHERS = [imitation, d3rlpy_1_0, d3rlpy_1_1, d3rlpy_2, dopamine, rlds_without_is_last, rlds_with_named_parts]


@pytest.mark.parametrize("write", WITH_PROPENSITIES + OTHERS)
def test_each_action_stays_with_its_step(tmp_path, write):
    write(tmp_path)
    assert steps_of(tmp_path) == STEPS
    assert propensities_of(open_dataset(tmp_path)) == [DENSITIES if write in WITH_PROPENSITIES else None]


@pytest.mark.parametrize("name", ["minari_hdf5", "minari_arrow"])
def test_minari_gives_what_its_collector_saw_and_the_bounds_of_the_space(name):
    dataset = open_dataset(WRITTEN_BY_MINARI / name)
    steps = [[np.asarray(value).tolist() for value in step[1:]] for step in dataset.transitions()]
    assert steps == json.loads((WRITTEN_BY_MINARI / "minari_steps.json").read_text())
    action = dataset.action_spec
    assert (action.shape, action.low, action.high) == ((2, 2), (-2, 0, 1, -np.inf), (2, 10, 3, np.inf))


def test_convert_keeps_actions_bounds_propensities_and_normalization(tmp_path):
    rllib_episodes(tmp_path)
    convert.command([str(tmp_path / "log.parquet"), str(tmp_path / "out"), "actions_normalized=true"])
    dataset = open_dataset(tmp_path / "out")
    assert (steps_of(tmp_path / "out"), propensities_of(dataset)) == (STEPS, [DENSITIES])
    assert (dataset.action_spec.low, dataset.actions_normalized) == ((-3, -3), True)


def test_inspect_shows_the_range_of_each_element(tmp_path, capsys):
    d4rl(tmp_path)
    inspect.command([str(tmp_path)])
    assert "1: mean 0.333333, std 1.24722, min -1, median 0, max 2\n" in capsys.readouterr().out
    inspect.command([str(tmp_path)], as_json=True)
    summary = json.loads(capsys.readouterr().out)
    assert (summary["continuous_actions"]["low"], summary["propensities"]) == ([None, None], True)


def flat(file, actions, **more):
    np.savez(file, **ROWS | {"actions": actions, "timeouts": LAST} | more)
    return file


def test_one_float_is_a_choice_if_it_is_always_whole_and_otherwise_an_amount(tmp_path):
    whole = flat(tmp_path / "a.npz", [[1.0], [0.0], [2.0], [1.0]])
    assert open_dataset(whole).action_spec is None
    assert [repr(step.action) for step in open_dataset(whole).transitions()] == ["1", "0", "2"]
    late = flat(tmp_path / "b.npz", [1, 0, 0.5, 1])
    assert [step[1] for step in steps_of([whole, late])] == [1, 0, 2, 1, 0, 0.5]
    with pytest.raises(InputError, match=r"continuous, and dataset\.action_count is for discrete"):
        open_dataset(late, action_count=2)
    with pytest.raises(InputError, match=r"shape \(\).*shape \(2,\).*cannot form one dataset"):
        open_dataset([late, flat(tmp_path / "c.npz", ROWS["actions"])])


@pytest.mark.parametrize("logged", [[0.5, 1.5, 1, 1], [0.5, 0, 1, 1], np.full((4, 2), 0.5), ["high"] * 4])
def test_faulty_probabilities_are_refused_only_if_they_were_asked_for(tmp_path, logged):
    file = flat(tmp_path / "log.npz", [0, 1, 0, 1], action_prob=logged)
    dataset = open_dataset(file)
    assert propensities_of(dataset) == [None]
    assert "`action_prob` lacks the probability" in dataset.warnings[0]
    with pytest.raises(InputError, match=r"propensity|action_prob"):
        steps_of(file, columns={"propensity": "action_prob"})


def test_the_ones_that_rllib_writes_for_epsilon_greedy_are_no_probabilities(tmp_path):
    batch = {"type": "SampleBatch"} | RLLIB | {"actions": [0, 1, 0], "action_prob": [1.0] * 3}
    assert propensities_of(open_dataset(write_lines(tmp_path / "log.json", [batch]))) == [None]


def test_a_new_obs_that_is_the_next_episodes_first_makes_no_transition(tmp_path):
    seen = [0.0, 1, 2, 10, 11, 12, 20, 21, 22, 30]
    lines = [
        {"type": "SampleBatch", "actions": [[0.5]], "dones": [float(t % 3 == 2)], "rewards": [t]}
        | {"obs": packed(np.array([[seen[t]]])), "new_obs": packed(np.array([[seen[t + 1]]]))}
        for t in range(9)
    ]
    file = write_lines(tmp_path / "log.json", lines)
    moves = [([first], [first + 1]) for first in (0, 1, 10, 11, 20, 21)]
    assert [step[::3] for step in steps_of(file, time_limit_steps=3)] == moves
    ends = [step.terminated for step in open_dataset(file, time_limit_steps=100).transitions()]
    assert ends == [False, False, True] * 3
