"""The user's code gives the same updates on one rank and on two with uneven shares of the batch."""

import json

import numpy as np
import pytest

from hvd_rl.cluster.collectives import Ranks
from tests.programs.own_batch import AUXILIARY, after_two_updates, own
from tests.support.jobs import run_script

GRAPH = "train.eager=false"
# Each has its settings, and whether every rank has to compute the whole batch.
QUICK = {
    "the auxiliary example": (AUXILIARY, False),
    "usual layers": ([*own("network", "usual_layers"), "agent.double=true"], False),
    "a layer with running statistics": (own("network", "running_centre"), True),
    "a loss with its own mean": (own("loss", "centred", job_wide=False), True),
}
SLOW = {
    "the auxiliary example": ([*AUXILIARY, GRAPH], False),
    "a loss with the job's mean": (own("loss", "centred", job_wide=True), False),
    "usual layers, masked as on a GPU": ([*own("network", "usual_layers"), GRAPH], False),
    "an augmented image": ([*own("network", "augmented_image"), GRAPH], False),
    "attention with dropout": (own("network", "attention"), False),
    "a GRU": (own("network", "recurrent"), False),
    "a GRU with dropout": ([*own("network", "recurrent", dropout=0.3), GRAPH], True),
    "a noisy layer that adds a loss": ([*own("network", "bottleneck"), GRAPH], True),
    "a branch that begins at zero, masked": ([*own("network", "gated_centring"), GRAPH], True),
    "renormalisation": (own("network", "one_layer", name="BatchNormalization", renorm=True), True),
    "a loss with layers": (own("loss", "Regression", rate=0.5, l2=0.1), False),
    "an agent's head": ([*own("name", "NormalizedHead"), GRAPH], False),
}


@pytest.mark.parametrize("cases", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)])
def test_two_updates_are_the_same_on_one_rank_and_on_two(cases):
    settings = {name: overrides for name, (overrides, _) in cases.items()}
    unseeded = {"unseeded": own("network", "unseeded")}
    results = run_script("own_batch.py", json.dumps(settings | unseeded), ranks=2)
    assert "the seed will not fix the weights" in results.pop("unseeded")["warnings"][0]
    for name, two in results.items():
        one = after_two_updates([*settings[name], "train.eager=true"], Ranks())
        assert two["states"][0] == two["states"][1], name
        np.testing.assert_allclose(two["states"][0], one["states"][0], rtol=1e-4, atol=1e-5, err_msg=name)
        assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-3, abs=1e-5), name
        _, needs_whole_batch = cases[name]
        assert len(two["warnings"]) == (1 if needs_whole_batch else 0), name
        assert all("computes the whole batch" in text for text in two["warnings"]), name
