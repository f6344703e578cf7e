"""GPUs without determinism clip by the norm that they all round alike."""

import pytest

from tests.mock_gpu import environment
from tests.support.jobs import QUICK, run, summary_of


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "replicas"), [(2, 1), (1, 2)])
def test_its_sum_of_integers_is_compiled_for_the_gpu(tmp_path, ranks, replicas):
    settings = *QUICK, "cluster.deterministic=false", f"cluster.replicas={replicas}"
    env = environment()
    env["XLA_FLAGS"] += f" --xla_dump_to={tmp_path / 'programs'} --xla_dump_hlo_as_text"
    run("train", "cartpole", *settings, "--run", tmp_path / "run", ranks=ranks, env=env)
    assert summary_of(tmp_path / "run")["updates"] == 48
    programs = [file.read_text() for file in tmp_path.glob("programs/*before_optimizations.txt")]
    assert any("s64[] reduce(" in program for program in programs)
