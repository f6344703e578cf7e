"""What a sweep decides before it starts anything."""

import pytest

from hvd_rl import InputError
from hvd_rl.cluster.horovod import version
from hvd_rl.experiments.sweep.grid import expand, split_values
from hvd_rl.experiments.sweep.packing import array_task, pack
from tests.experiments.made_up import command, logged_run


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("dqn, c51", ["dqn", "c51"]),
        ("[64,64]", ["[64,64]"]),
        ("[64],[64,64]", ["[64]", "[64,64]"]),
        ('{"a": "],", "b": 1},{}', ['{"a": "],", "b": 1}', "{}"]),
        ("'a,b',c", ["'a,b'", "c"]),
        ("bob's,ann's", ["bob's", "ann's"]),
        (",", [","]),
    ],
)
def test_only_commas_outside_brackets_and_quotes_separate_values(text, values):
    assert split_values(text) == values


def test_a_grid_covers_every_combination_before_its_second_seed():
    grid = expand(
        "cartpole,cartpole-ppo", ["seed=1", "seed=7", "env.id=ALE/Pong-v5,Acrobot-v1", "agent.gamma=0.5"], 2
    )
    assert [run.name for run in grid.runs[1:5]] == [
        "config=cartpole,env.id=Acrobot-v1/seed=7",
        "config=cartpole-ppo,env.id=ALE_Pong-v5/seed=7",
        "config=cartpole-ppo,env.id=Acrobot-v1/seed=7",
        "config=cartpole,env.id=ALE_Pong-v5/seed=8",
    ]
    last = grid.runs[7].config
    assert (last.agent.name, last.env.id, last.seed, last.agent.gamma) == ("ppo", "Acrobot-v1", 8, 0.5)


def test_a_grid_may_vary_a_key_that_only_some_of_its_agents_have():
    grid = expand("cartpole", ["agent.name=dqn,ppo", "agent.clip_range=0.1,0.2"], 1)
    assert {run.name: getattr(run.config.agent, "clip_range", None) for run in grid.runs} == {
        "agent.name=dqn,agent.clip_range=0.1/seed=0": None,
        "agent.name=dqn,agent.clip_range=0.2/seed=0": None,
        "agent.name=ppo,agent.clip_range=0.1/seed=0": 0.1,
        "agent.name=ppo,agent.clip_range=0.2/seed=0": 0.2,
    }


def test_any_values_get_folders_of_their_own_inside_the_sweep():
    runs = expand("cartpole", [f"env.kwargs.x=../..,a/b,a b,A_B,é,{'x' * 300}"], 1).runs
    assert len({run.name.lower() for run in runs}) == 6
    assert all(run.name.count("/") == 1 and ".." not in run.name and len(run.name) < 100 for run in runs)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["agent.name=dqn,c52"], "Did you mean c51"),
        (["train.env_steps=50,000"], "Write 50_000"),
        (["optimizer.learning_rate=1e-3,0.001"], "are the same settings"),
        (["seed=1,2"], "--seeds counts up"),
        (["agent.gamma=0.9,0.7", "agent.gamma=0.8"], "given twice"),
        (["dqn"], "should be a setting"),
        (["--seeds", 10_001], "at most 10,000"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_is_written(words, message, tmp_path):
    with pytest.raises(InputError, match=message):
        command("sweep", "cartpole", "--seeds", 2, *words, "--run", tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ('{"format_version": 1, "keys": ["agent.name"], "runs": []}', "is a sweep over agent.name, seeds"),
        ('{"format_version": 1, "keys": [], "runs": ["../x"]}', "outside the folder"),
        ('{"format_version": 2}', "Upgrade hvd_rl"),
        ("my notes", "is no sweep's list of runs"),
    ],
)
def test_a_folder_that_holds_something_else_is_left_alone(manifest, message, tmp_path):
    (tmp_path / "sweep.json").write_text(manifest)
    with pytest.raises(InputError, match=message):
        command("sweep", "cartpole", "--seeds", 1, "--run", tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [manifest]


def test_the_launcher_of_an_outdated_horovod_is_given_no_secrets(tmp_path, monkeypatch):
    monkeypatch.setattr(version, "installed_version", lambda: "0.28.1")
    with pytest.raises(InputError, match=r"may show your environment .* hvd-rl install-horovod"):
        command("sweep", "cartpole", "--seeds", 1, "--ranks", 2, "--run", tmp_path / "sweep")


def test_a_finished_run_with_other_settings_does_not_pass_for_done(tmp_path):
    logged_run(tmp_path / "seed=0", 1.0, "agent.gamma=0.5", env_steps=60_000)
    with pytest.raises(InputError, match="holds a different experiment"):
        command("sweep", "cartpole", "--seeds", 1, "--run", tmp_path)
    assert "finished" in command("sweep", "cartpole", "agent.gamma=0.5", "--seeds", 1, "--run", tmp_path)


@pytest.mark.parametrize(
    ("runs", "ranks", "threads", "parallel", "gpus", "expected"),
    [
        (20, 1, None, None, "", (1, [[]] * 8)),
        (2, 1, None, None, "", (4, [[]] * 2)),
        (20, 2, 2, None, "", (2, [[]] * 2)),
        (20, 16, None, None, "", (1, [[]])),
        (20, 2, None, None, "45679", (2, [["4", "5"], ["6", "7"]])),
        (20, 1, None, 3, "01", (2, [["0"], ["1"], ["0"]])),
        (20, 2, None, None, "0", (4, [["0"]])),
    ],
)
def test_runs_are_packed_onto_eight_cores_and_the_gpus(runs, ranks, threads, parallel, gpus, expected):
    assert pack(runs, ranks, threads, parallel, 8, list(gpus)) == expected


def test_each_run_gets_a_gpu_for_each_of_its_replicas():
    assert pack(20, 1, None, None, 8, list("4567"), replicas=2) == (4, [["4", "5"], ["6", "7"]])


def test_array_tasks_know_their_place_if_their_ids_are_evenly_spaced():
    def share(**values):
        return array_task({f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in values.items()})

    assert share() == (0, 1)
    assert share(ID=2, COUNT=3) == (2, 3)
    assert [share(ID=n, COUNT=3, MIN=10, MAX=20, STEP=5) for n in (10, 15, 20)] == [(0, 3), (1, 3), (2, 3)]
    with pytest.raises(InputError, match="evenly spaced"):
        share(ID=2, COUNT=3, MIN=1, MAX=7, STEP=1)
