"""What every agent has to do: learn known values, not depend on the rank count, repeat, and resume."""

import json

import numpy as np
import pytest

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import StoppedError
from hvd_rl.runs.array_files import unpack
from hvd_rl.training.reporting import Reporter
from tests.programs.one_batch import CLIP, CNN, updated
from tests.support.agents import AGENTS, OFFLINE
from tests.support.envs import TWO_ROOMS_Q, TwoRooms
from tests.support.jobs import run_script, train
from tests.support.logs import write_log
from tests.support.marks import slow

ONE_OF_EACH_KIND = ("dqn", "ppo", "cql")
# These learn only in the long tests. Their losses are worked by hand in tests/agents/test_losses.py.
VARIANTS_OF_DQN = ("c51", "qr_dqn", "iqn", "rem", "munchausen", "bcq", "btr", "bbf")


def latest_state(run):
    return unpack(max(run.glob("checkpoints/*/learner.npz")).read_bytes())


@pytest.mark.parametrize(
    ("name", "resumes"),
    [
        *((name, name in ONE_OF_EACH_KIND) for name in AGENTS if name not in VARIANTS_OF_DQN),
        *(slow(name, True) for name in AGENTS if name not in ONE_OF_EACH_KIND),
    ],
)
def test_learns_the_known_answer_and_resumes_to_the_same_bits(name, resumes, tmp_path, monkeypatch):
    preset, overrides = AGENTS[name]
    if name in OFFLINE:
        write_log(tmp_path / "log", TwoRooms(), 300, lambda room, episode, draw: int(draw.random() < 0.7))
        overrides = [*overrides, f"dataset.path={tmp_path / 'log'}"]
    whole = train(tmp_path / "whole", *overrides, preset=preset)
    policy, rooms = hvd_rl.load_policy(tmp_path / "whole"), np.arange(2)
    assert whole["eval_return"] == 2
    assert policy.act(rooms).tolist() == [1, 1]
    if name in ("bc", "ppo", "impala"):
        with pytest.raises(hvd_rl.InputError, match="learns no Q-values"):
            policy.q_values(rooms)
    elif name not in ("munchausen", "btr"):
        assert policy.q_values(rooms) == pytest.approx(TWO_ROOMS_Q, abs=0.1)
    if not resumes:
        return

    # The same seed again, stopped once it has all its data, and resumed. Envs would restart their episodes.
    with monkeypatch.context() as patch:
        show = Reporter.show

        def stop_when_all_is_collected(reporter, bar):
            show(reporter, bar)
            if reporter.progress.env_steps == whole["env_steps"]:
                raise StoppedError("the test")

        patch.setattr(Reporter, "show", stop_when_all_is_collected)
        stopped = train(tmp_path / "parts", *overrides, preset=preset)
    assert stopped["status"] == "stopped"
    assert 0 < stopped["updates"] < whole["updates"]
    resumed = train(tmp_path / "parts", *overrides, preset=preset)
    assert (resumed["resumed_from_updates"], resumed["updates"]) == (stopped["updates"], whole["updates"])
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    first, second = latest_state(tmp_path / "whole"), latest_state(tmp_path / "parts")
    assert all((first[key] == second[key]).all() for key in first)


@pytest.mark.parametrize(
    ("ranks", "eager", "way"),
    [
        # Compiling takes far longer than three updates.
        (2, {name: name not in ("dqn", CNN) for name in [*ONE_OF_EACH_KIND, CNN]}, "direct"),
        slow(2, dict.fromkeys(AGENTS, False), "direct"),
        slow(2, {"btr on images": False, "hadamax": False}, "direct"),
        slow(3, {"dqn": False, "iqn": False, CNN: False}, "direct"),
        slow(2, {"ppo": False, CNN: False}, "negotiated"),
    ],
)
def test_a_batch_split_over_ranks_gives_the_update_of_one_rank(ranks, eager, way):
    results = run_script("one_batch.py", json.dumps(eager), way, ranks=ranks)
    for name in eager:
        change, norm, digests = results[name]
        alone, norm_alone, _ = updated(name, Ranks(), eager[name])
        assert norm > 2 * CLIP, "clipping has to be active"
        assert np.abs(alone).max() > 1e-3
        # Rounding may change which of two near equals a pooling takes.
        slack = 50 if name == "hadamax" else 1
        assert change == pytest.approx(alone, abs=1e-6 * slack), name
        assert norm == pytest.approx(norm_alone, rel=1e-5 * slack)
        assert digests == [digests[0]] * ranks


@pytest.mark.parametrize("name", ["dqn", *map(slow, ["cql", "brq"])])
def test_hl_gauss_learns_the_known_values_in_a_range_that_fits_itself(name, tmp_path):
    preset, overrides = AGENTS[name]
    overrides = [
        *overrides,
        "agent.head=hl_gauss",
        "agent.atoms=21",
        "agent.value_min=null",
        "agent.value_max=null",
    ]
    if name in OFFLINE:
        write_log(tmp_path / "log", TwoRooms(), 300, lambda room, episode, draw: int(draw.random() < 0.7))
        overrides.append(f"dataset.path={tmp_path / 'log'}")
    train(tmp_path / "run", *overrides, preset=preset)
    assert hvd_rl.load_policy(tmp_path / "run").q_values(np.arange(2)) == pytest.approx(TWO_ROOMS_Q, abs=0.1)
