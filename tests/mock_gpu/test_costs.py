"""What a GPU is asked for in the steady state, counted on the mock driver."""

from pathlib import Path

import pytest

from tests.mock_gpu import Counts, environment
from tests.mock_gpu.steady_state import steady_state
from tests.support.jobs import run, run_script

BRIEF = ["train.env_steps=1024", "train.warmup_env_steps=256"]
MB = 1e6


def test_an_atari_update_uploads_only_new_frames_and_asks_the_gpu_less_than_once(tmp_path):
    (update,) = steady_state(tmp_path / "counts", ("atari", [*BRIEF, "replay.capacity=200_000"]))
    assert update["bytes_up"] <= 0.3 * MB
    assert 30 < update["launches"] <= 100  # too few would be a loop that never ran
    assert update["downloads"] <= 1
    assert 1411 * MB < update["peak_bytes"] < 2 * 1411 * MB, "the mirror has to be written in place"
    assert Counts.read(tmp_path / "counts").contexts == 0b0001


@pytest.mark.slow
def test_a_replay_too_large_for_the_gpu_is_uploaded_once_a_batch_from_memory_left_alone(tmp_path):
    settings = [*BRIEF, "replay.capacity=400_000"]
    (update,) = steady_state(tmp_path / "counts", ("atari", settings), memory_mb=4000, upload_ms=10)
    assert 2 * 32 * 4 * 84 * 84 < update["bytes_up"] <= 2.4 * MB
    assert 30 < update["launches"] <= 100
    assert update["downloads"] <= 1
    assert Counts.read(tmp_path / "counts").spoiled_uploads == 0


def test_the_mock_notices_a_source_that_changes_during_its_upload(tmp_path):
    program = """
import ctypes
driver, size = ctypes.CDLL("libcuda.so.1"), 1 << 20
source, target = ctypes.create_string_buffer(size), ctypes.create_string_buffer(size)
for hasty in (False, True):
    driver.cuMemcpyHtoDAsync_v2(target, source, ctypes.c_size_t(size), None)
    source[0] = hasty
    driver.cuStreamSynchronize(None)
"""
    run("-c", program, program="python", env=environment(tmp_path / "counts", upload_ms=1))
    counts = Counts.read(tmp_path / "counts")
    assert (counts.uploads, counts.spoiled_uploads) == (2, 1)


@pytest.mark.slow
def test_eight_actor_processes_cost_the_gpu_what_one_does(tmp_path):
    runs = [("atari", [*BRIEF, "replay.capacity=4000", f"actors.processes={count}"]) for count in (1, 8)]
    one, eight = steady_state(tmp_path / "counts", *runs)
    assert (eight["launches"], eight["downloads"]) == (one["launches"], one["downloads"])


@pytest.mark.slow
def test_between_two_ranks_updates_only_the_gradient_that_gloo_sums_is_fetched(tmp_path):
    one, three = run_script(
        Path(__file__).with_name("chunk_downloads.py"), ranks=2, env=environment(tmp_path / "n")
    )
    assert three - one == 2


@pytest.mark.slow
def test_by_default_only_the_rank_with_a_gpu_learns_and_it_uploads_no_more_than_alone(tmp_path):
    settings = ("atari", [*BRIEF, "train.env_steps=1536", "replay.capacity=4000"])
    (alone,) = steady_state(tmp_path / "alone", settings)
    (learner,) = steady_state(tmp_path / "learner", settings, ranks=3)
    print(alone, learner)
    assert learner["uploads"] <= alone["uploads"]
    assert learner["bytes_up"] <= alone["bytes_up"]
    assert learner["downloads"] <= alone["downloads"]
    assert learner["launches"] > 30


@pytest.mark.slow
def test_btr_uploads_no_batch_and_reads_back_little_but_its_actions(tmp_path):
    settings = ["train.env_steps=4096", "train.warmup_env_steps=512", "replay.capacity=20_000"]
    (update,) = steady_state(tmp_path / "counts", ("atari-btr", settings))
    print(update)
    # Each of 64 steps sends its stack of four frames to act on, and its new frame to the replay buffer.
    assert update["bytes_up"] <= 1.5 * 64 * (4 + 1) * 84 * 84
    # Their actions come back once. A round of 4 updates reads its results, and in so short a run logs two variables.
    assert update["downloads"] <= 1 + 3 / 4
    assert 100 < update["launches"] < 1000
