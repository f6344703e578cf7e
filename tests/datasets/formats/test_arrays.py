"""D4RL's layout, d3rlpy's and Minari's."""

import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest

from hvd_rl import InputError, open_dataset
from hvd_rl.datasets.formats import npz
from tests.datasets.damage import corrupt, cut, digests_after
from tests.datasets.samples import SAMPLES, copy_of, digest_of, expected, steps_of
from tests.datasets.writers import npy_header, write_hdf5

ROWS = {
    "observations": np.arange(6.0)[:, None],
    "actions": np.array([0, 1, 0, 1, 0, 1]),
    "rewards": np.arange(6.0) * 10,
    "terminals": np.array([0, 0, 0, 0, 1, 0]),
}
STEPS = {key: ROWS[key] for key in ("actions", "rewards")}
THIRD = np.arange(6) % 3 == 2
IMITATION = {
    "obs": np.arange(7.0)[:, None],
    "acts": [0, 1, 0, 1, 1],
    "rews": [10, 20, 30, 40, 50],
    "indices": [3],
    "terminal": [True, True],
    "infos": np.array([{}] * 5),
}


def sample_arrays(name):
    with h5py.File(SAMPLES / name / "dataset.hdf5") as root:
        return {key: node[()] for key, node in root.items() if isinstance(node, h5py.Dataset)}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("name", ["d4rl_hdf5_cartpole_next", "d4rl_hdf5_shaped_nonext"])
def test_npz_gives_what_hdf5_gives(tmp_path, monkeypatch, name, save, large):
    if large:
        monkeypatch.setattr(npz, "_IN_MEMORY_BYTES", 0)
    save(tmp_path / "log.npz", **sample_arrays(name), infos=np.array([{}], object))
    good = expected(name)["recoverable"]["digest"]
    assert digest_of(tmp_path / "log.npz") == good
    assert digests_after(corrupt, tmp_path, 15) | digests_after(cut, tmp_path, 5) <= {good}


def test_without_timeouts_a_step_limit_finds_the_ends(tmp_path):
    file = write_hdf5(tmp_path / "log.h5", ROWS)
    assert steps_of(file, time_limit_steps=3) == [
        ([0], 0, 0, [1]),
        ([1], 1, 10, [2]),
        ([3], 1, 30, [4]),
        ([4], 0, 40, None),
    ]


def test_without_timeouts_next_observations_show_the_ends(tmp_path):
    after = np.array([1, 2, 77, 4, 88, 99.0])[:, None]
    dataset = open_dataset(write_hdf5(tmp_path / "log.h5", ROWS | {"next_observations": after}))
    assert [e.observations[0].ravel().tolist() for e in dataset.episodes()] == [
        [0, 1, 2, 77],
        [3, 4, 88],
        [5, 99],
    ]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (ROWS | {"actions": np.full((6, 2), np.nan)}, "the action holds nan"),
        (ROWS | {"actions": np.zeros((6, 2), int)}, "compound actions: integers of shape"),
        (ROWS | {"observations": np.zeros((12, 1))}, r"`observations` has the shape \[12, 1\]"),
        (ROWS | {"observations": np.array([{}] * 6)}, "holds object values"),
        (ROWS | {"rewards": np.full(6, np.nan)}, "the reward holds nan"),
        (ROWS | {"terminals": np.full(6, 0.99)}, "a flag is 0 or 1"),
        ({key: ROWS[key] for key in list(ROWS)[:3]}, "has no `terminals`, `dones` or `episode_starts`"),
        (ROWS | {"action_mask": np.full((6, 2), -1e9)}, r"a mask holds 0 or 1.*ignore=\[action_mask\]"),
        (IMITATION | {"indices": [5]}, "`indices` does not fit 5 actions"),
        ({"obs": [0], "acts": [0], "indices": [0]}, "imitation library"),
        (
            {"x": [0]},
            "has no `observations`; its keys are x. Name the right one with dataset.columns.features",
        ),
    ],
)
def test_what_only_looks_like_d4rl_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "log.npz", **arrays)
    with pytest.raises(InputError, match=message):
        steps_of(tmp_path / "log.npz")


@pytest.mark.parametrize(
    ("arrays", "columns"),
    [
        ({"obs": ROWS["observations"], "episode_starts": np.roll(THIRD, 1), "episode_returns": [1, 2]}, {}),
        ({"states": ROWS["observations"], "next_states": ROWS["observations"] + 1, "dones": THIRD}, {}),
        ({"Obs": ROWS["observations"], "terminations": THIRD, "truncations": np.zeros(6)}, {}),
        ({"x": ROWS["observations"], "over": THIRD}, {"features": "x", "terminated": "over"}),
        ({"state": ROWS["observations"], "game": [7, 7, 7, 3, 3, 3]}, {"episode": "game"}),
    ],
)
def test_other_key_names_give_the_same_steps(tmp_path, arrays, columns):
    np.savez(tmp_path / "log.npz", **STEPS, **arrays)
    steps = [([n], n % 2, 10 * n, None if n % 3 == 2 else [n + 1]) for n in range(6)]
    assert steps_of(tmp_path / "log.npz", columns=columns) == steps


@pytest.mark.parametrize("flags", [{"terminals": np.arange(6) == 5}, {"truncated": np.arange(6) == 2}])
def test_a_done_that_is_no_termination_is_a_time_limit(tmp_path, flags):
    now = ROWS["observations"]
    file = write_hdf5(tmp_path / "log.h5", STEPS | flags | {"obs": now, "next_obs": now + 1, "dones": THIRD})
    assert [(e.terminated, e.truncated) for e in open_dataset(file).episodes()] == [
        (False, True),
        (True, False),
    ]


def test_imitation_trajectories_keep_their_final_observations(tmp_path):
    np.savez_compressed(tmp_path / "log.npz", **IMITATION)
    assert steps_of(tmp_path / "log.npz", time_limit_steps=3) == [
        ([0], 0, 10, [1]),
        ([1], 1, 20, [2]),
        ([2], 0, 30, [3]),
        ([4], 1, 40, [5]),
        ([5], 1, 50, None),
    ]


def test_a_fault_in_a_block_names_its_own_episode_and_step(tmp_path):
    arrays = ROWS | {"terminals": THIRD, "rewards": [0, 0, 0, 0, np.inf, 0]}
    with pytest.raises(InputError, match="rows 3 to 5: episode 1: step 1: the reward holds inf"):
        steps_of(write_hdf5(tmp_path / "log.h5", arrays))


def test_headers_that_claim_too_much_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "log.npz", "w") as archive, h5py.File(tmp_path / "log.h5", "w") as root:
        for key in ROWS:
            archive.writestr(f"{key}.npy", npy_header((10**12,)))
            root.create_dataset(key, (10**12,), "f4", chunks=(1024,))
    for file in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"claims the shape \[1000000000000\]"):
            open_dataset(file)


def test_a_link_to_another_file_is_not_followed(tmp_path):
    other = write_hdf5(tmp_path / "other.h5", ROWS)
    with pytest.raises(InputError, match="link to another file"):
        open_dataset(write_hdf5(tmp_path / "log.h5", ROWS | {"rewards": h5py.ExternalLink(other, "rewards")}))


def test_d3rlpy_tuple_observations_keep_their_order(tmp_path):
    arrays = {f"observations_0_{j}": [[j], [j + 0.5]] for j in range(11)}
    arrays |= {"actions_0": [[1], [0]], "rewards_0": [[2], [3]], "terminated_0": False, "num_episodes": 1}
    (step,) = open_dataset(write_hdf5(tmp_path / "log.h5", arrays)).transitions()
    assert np.ravel(step.next_observation).tolist() == [j + 0.5 for j in range(11)]
    assert (step.action, step.reward, step.terminated) == (1, 2, False)


def test_minari_0_4_keeps_its_spaces_in_the_hdf5_file(tmp_path):
    arrays = {"observations/_index_0": [5, 6], "observations/_index_1": [[0.5], [1.5]], "actions": [-1]}
    arrays |= {"rewards": [2.0], "terminations": [False], "truncations": [True]}
    file = write_hdf5(
        tmp_path / "main_data.hdf5", {f"episode_0/{key}": value for key, value in arrays.items()}
    )
    members = [{"type": "Discrete", "n": 2, "start": 5}, {"type": "Box", "shape": [1], "dtype": "float64"}]
    with h5py.File(file, "a") as root:
        root.attrs["observation_space"] = json.dumps({"type": "Tuple", "subspaces": members})
        root.attrs["action_space"] = json.dumps({"type": "Discrete", "n": 3, "start": -1})
    dataset = open_dataset(tmp_path)
    np.testing.assert_equal(list(dataset.transitions()), [(0, (5, [0.5]), -1, 2.0, (6, [1.5]), False, True)])
    assert (dataset.action_spec.start, dataset.observation_spec.fields[0].counts) == (-1, (2,))


def test_minari_jpeg_frames_of_equal_length_form_a_matrix(tmp_path):
    (file,) = copy_of("minari_hdf5_pong_jpeg", tmp_path).rglob("*.hdf5")
    with h5py.File(file, "a") as root:
        first = root["episode_0/observations"][0]
        del root["episode_0/observations"]
        root["episode_0/observations"] = np.tile(first, (121, 1))
    (episode,), (original,) = (
        open_dataset(path).episodes() for path in (file, SAMPLES / "minari_hdf5_pong_jpeg")
    )
    assert (episode.observations[0] == original.observations[0][0]).all()


def test_minari_refuses_a_lost_episode_and_compound_actions(tmp_path):
    data = copy_of("minari_arrow_cartpole", tmp_path) / "cartpole" / "test-v0" / "data"
    shutil.move(data / "10", tmp_path)
    with pytest.raises(InputError, match=r"holds 11 of its 12 episodes.*10"):
        open_dataset(data)
    shutil.move(tmp_path / "10", data)
    (data / "metadata.json").write_text((data / "metadata.json").read_text().replace("Discrete", "Box"))
    with pytest.raises(InputError, match="actions are compound"):
        open_dataset(data)
