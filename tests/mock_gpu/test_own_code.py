"""Plug-ins on the mock driver, where a layer's collectives and its averages meet XLA and masked updates."""

import pytest

from tests.mock_gpu import environment
from tests.programs.own_batch import AUXILIARY, own
from tests.support.jobs import QUICK, train_each


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_layers_in_training_mode_run_all_their_updates(ranks, tmp_path):
    cases = [
        [*AUXILIARY, "agent.normalize_rewards=true", "optimizer.name=adamw"],
        [*own("network", "usual_layers"), *own("loss", "centred", job_wide=False)],
    ]
    runs = [("cartpole", [*QUICK, *case], tmp_path / str(index)) for index, case in enumerate(cases)]
    assert [summary["updates"] for summary in train_each(runs, ranks, 1500, environment())] == [48, 48]
