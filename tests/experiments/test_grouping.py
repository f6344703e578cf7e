from hvd_rl.experiments.grouping import group
from hvd_rl.experiments.results import read_results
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
    (task,) = group(read_results([tmp_path]).runs, [])
    assert {variant.label: len(variant.runs) for variant in task.variants} == {
        "cql, data digest=aaaa": 2,
        "cql, data digest=bbbb": 1,
    }
