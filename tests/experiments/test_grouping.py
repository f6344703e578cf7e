"""Which runs are pooled as seeds of one variant, and what their labels say."""

from hvd_rl.experiments.report.grouping import differing_keys, group
from hvd_rl.experiments.report.runs import read_runs
from tests.experiments.made_up import logged_run


def test_runs_on_other_data_under_one_path_are_not_seeds_of_one_variant(tmp_path):
    for seed, data in enumerate(["aaaa", "aaaa", "bbbb"]):
        logged_run(
            tmp_path / str(seed),
            1.0,
            f"seed={seed}",
            "dataset.path=log.csv",
            preset="offline",
            dataset_fingerprint=data,
        )
    (task,) = group(read_runs([tmp_path]).runs, [])
    assert {variant.label: len(variant.runs) for variant in task.variants} == {
        "brq, data digest=aaaa": 2,
        "brq, data digest=bbbb": 1,
    }


def test_a_key_differs_only_among_the_runs_that_use_it(tmp_path):
    logged_run(tmp_path / "a", 1, "agent.clip_range=0.1", "agent.atoms=11")
    logged_run(tmp_path / "b", 1, "agent.clip_range=0.3", "agent.atoms=21", "seed=1")
    for atoms in (11, 21):
        logged_run(tmp_path / f"c{atoms}", 1, "agent.name=c51", f"agent.atoms={atoms}", "agent.huber_delta=7")
    (task,) = group(read_runs([tmp_path]).runs, [])
    assert {variant.label: len(variant.runs) for variant in task.variants} == {
        "dqn": 2,
        "c51, agent.atoms=11": 1,
        "c51, agent.atoms=21": 1,
    }
    assert differing_keys([variant.settings for variant in task.variants]) == [
        "agent.name",
        "agent.head",
        "agent.atoms",
    ]


def test_a_label_names_the_users_loss_and_not_the_other_agents_keys_that_it_may_read(tmp_path):
    loss = tmp_path / "loss.py"
    loss.write_text("def mine(batch, networks): ...")
    logged_run(tmp_path / "a", 1, "agent.name=c51", "agent.atoms=11")
    logged_run(tmp_path / "b", 1)
    logged_run(tmp_path / "c", 1, f"agent.loss={loss}:mine")
    (task,) = group(read_runs([tmp_path]).runs, [])
    assert [variant.label for variant in task.variants] == ["c51", "dqn", "dqn, agent.loss=loss.py:mine"]


def test_an_envs_settings_can_share_one_task(tmp_path):
    for mass in (1, 2):
        logged_run(tmp_path / str(mass), mass, f"env.kwargs.mass={mass}")
    logged_run(tmp_path / "other", 3, "env.id=Acrobot-v1")
    runs = read_runs([tmp_path]).runs
    assert len(group(runs, [])) == 3
    cartpole, _ = group(runs, [], compare_envs=True)
    assert {variant.label: variant.scores for variant in cartpole.variants} == {
        "dqn, env.kwargs.mass=1": [1],
        "dqn, env.kwargs.mass=2": [2],
    }


def test_a_run_that_changed_on_the_way_is_no_seed_of_those_that_did_not(tmp_path):
    logged_run(tmp_path / "a", 1, status="stopped", stop_reason="train.stop_at_return")
    changes = logged_run(tmp_path / "b", 2, "seed=1") / "changes.jsonl"
    changes.write_text('{"key": "optimizer.learning_rate", "old": 0.1, "new": 0.001, "env_steps": 5000}\n')
    (task,) = group(read_runs([tmp_path]).runs, [])
    assert {variant.label: variant.scores for variant in task.variants} == {
        "dqn": [1],
        "dqn, changes=optimizer.learning_rate was 0.1 until 5,000": [2],
    }
