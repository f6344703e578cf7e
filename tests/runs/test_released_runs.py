"""Runs that release 311be2c wrote, with what it answered for them and what it made of them when resumed."""

import json
import tarfile

import numpy as np
import pytest

import hvd_rl
from tests.support.jobs import ROOT, train
from tests.support.presets import retune


@pytest.mark.parametrize("name", ["prioritized", "box", "table", "plugins"])
def test_a_released_run_answers_as_it_did_and_resumes_with_its_replay(name, tmp_path, monkeypatch):
    with tarfile.open(ROOT / "tests/data/runs_0.1.0.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected, config = (
        json.loads((tmp_path / "expected.json").read_text())[name],
        tmp_path / name / "config.yaml",
    )
    config.write_text(config.read_text().replace("/tmp/project", str(tmp_path)))  # where they were written

    retuned = {"agent.gamma": 0.5, "optimizer.max_gradient_norm": 1e-3, "agent.normalize_rewards": True}
    retune(monkeypatch, tmp_path, expected["preset"], retuned)

    def answer():
        policy, observations = (
            hvd_rl.load_policy(name, trust_code=True),
            np.float32([expected["observation"]]),
        )
        return (policy.q_values if policy.has_q_values else policy.act)(observations)[0]

    assert answer() == pytest.approx(expected["answer"], abs=1e-6)
    summary = train(name, *expected["overrides"], expected["longer"], preset=expected["preset"])
    assert summary.items() >= expected["summary_after_resuming"].items()
    assert answer() == pytest.approx(expected["answer_after_resuming"], abs=1e-5)
    assert answer() != pytest.approx(expected["answer"], abs=1e-4)
