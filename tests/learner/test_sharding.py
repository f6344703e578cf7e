"""Ranks that divide the optimizer's work make the updates of one rank, and save what it would."""

import numpy as np
import pytest

from hvd_rl.runs.array_files import unpack
from hvd_rl.runs.checkpoints import manifests
from tests.programs.sharded import CASES, updated
from tests.support.jobs import run_script, train_each
from tests.support.logs import write_cartpole_log


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "names"), [(2, ["adam"]), (3, list(CASES))])
def test_sharded_optimizers_give_the_weights_and_moments_of_one_rank(ranks, names):
    for name, shared in run_script("sharded.py", *names, ranks=ranks).items():
        alone = updated(name)
        assert shared["sharded"] == (name != "clipped by Keras"), name
        assert len(set(shared["digests"])) == 1, name
        assert shared["norm"] == pytest.approx(alone["norm"], rel=1e-5), name
        assert shared["change"].keys() == alone["change"].keys(), name
        for key, change in alone["change"].items():
            scale = np.abs(change).max()
            np.testing.assert_allclose(
                shared["change"][key], change, atol=2e-3 * scale, err_msg=f"{name}: {key}"
            )


@pytest.mark.slow
def test_a_sharded_run_resumes_with_the_same_bits_and_on_other_rank_counts(tmp_path):
    write_cartpole_log(tmp_path / "log", 6)
    settings = [
        f"dataset.path={tmp_path / 'log'}",
        "agent.hidden_units=[512,512]",
        "optimizer.decay_updates=400",
    ]
    settings += ["evaluation.every_updates=null", "dataset.validation_fraction=0"]

    def runs(*lengths):
        return [
            ("offline", [*settings, f"train.updates={updates}"], tmp_path / name) for name, updates in lengths
        ]

    whole, _, parts = train_each(runs(("whole", 200), ("parts", 100), ("parts", 200)), ranks=2)
    assert parts["resumed_from_updates"] == 100
    assert parts["weights_sha256"] == whole["weights_sha256"]
    for ranks, updates in [(3, 300), (1, 400)]:
        (summary,) = train_each(runs(("parts", updates)), ranks)
        assert (summary["resumed_from_updates"], len(set(summary["weights_sha256"]))) == (updates - 100, 1)
    checkpoints = tmp_path / "whole/checkpoints"
    manifest = manifests.read_manifest(checkpoints, manifests.committed_numbers(checkpoints)[0])
    state = unpack((checkpoints / manifest.learner["file"]).read_bytes())
    moments = [
        array for key, array in state.items() if key.startswith("optimizer") and array.shape == (512, 512)
    ]
    assert moments
    assert all(moment[:256].any() and moment[256:].any() for moment in moments)
