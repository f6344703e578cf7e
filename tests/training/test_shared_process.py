"""Many jobs in one process, in turn and on threads."""

import statistics
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import hvd_rl
from hvd_rl.training import shared_process
from hvd_rl.training.shared_process import one_more_job
from tests.support.jobs import QUICK, run_script, train
from tests.support.logs import write_cartpole_log


@pytest.mark.slow
@pytest.mark.parametrize(("jobs", "megabytes_per_job"), [(15, 3), (300, 1)])
def test_memory_and_mappings_stay_level(jobs, megabytes_per_job, tmp_path):
    write_cartpole_log(tmp_path / "log", 20)
    usage = run_script("many_jobs.py", jobs, tmp_path / "log", ranks=1, seconds=30 * jobs)
    fifth = jobs // 5

    def growth_per_job(name):
        early = statistics.mean(after[name] for after in usage[fifth : 2 * fifth])
        late = statistics.mean(after[name] for after in usage[-fifth:])
        return (late - early) / (3 * fifth)

    assert growth_per_job("megabytes") < megabytes_per_job
    assert growth_per_job("mappings") < 1
    assert growth_per_job("threads") < 0.1
    assert growth_per_job("descriptors") < 0.1


@pytest.mark.slow
def test_jobs_on_two_threads_end_with_the_weights_of_their_seeds(tmp_path):
    def weights(name, seed):
        return train(tmp_path / name, *QUICK, "train.env_steps=384", f"seed={seed}")["weights_sha256"]

    with ThreadPoolExecutor(2) as pool:
        on_threads = list(pool.map(weights, "abcd", [1, 2, 2, 1]))
    one, two = weights("e", 1), weights("f", 2)
    assert one != two
    assert on_threads == [one, two, two, one]


def test_jobs_overlap_until_memory_has_to_be_freed(monkeypatch):
    events = []
    monkeypatch.setattr(shared_process, "_MAX_OVERLAPPING_JOBS", 2)
    monkeypatch.setattr(shared_process, "_free_memory", lambda: events.append("freed"))

    def job(name):
        with one_more_job(has_peers=False):
            events.append(name)

    with one_more_job(has_peers=False) as end_set_up:
        end_set_up()
        events.clear()
        second, third = (threading.Thread(target=job, args=[name]) for name in ("second", "third"))
        second.start()
        second.join()
        third.start()
        third.join(0.2)
        job("from a callback")
    third.join()
    assert events == ["second", "from a callback", "freed", "third"]


def test_a_rank_refuses_a_second_job_beside_its_first():
    with one_more_job(has_peers=True), pytest.raises(hvd_rl.InputError, match="one run after another"):
        one_more_job(has_peers=True).__enter__()
