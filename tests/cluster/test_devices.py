"""Which GPU a rank takes, and when the ranks use NCCL."""

import pytest

from hvd_rl.cluster.devices import claim_device, gpu_for_rank
from hvd_rl.cluster.nccl import RankResources, nccl_obstacle
from hvd_rl.cluster.tensorflow_import import import_tensorflow

GB = 2**30


@pytest.mark.parametrize(
    ("visible", "expected"), [(0, [None] * 6), (1, [0] * 6), (4, [0, 1, 2, 3, 0, 1])], ids=["0", "1", "4"]
)
def test_more_ranks_than_gpus_wrap_around(visible, expected):
    assert [gpu_for_rank(rank, visible) for rank in range(6)] == expected


def test_a_program_that_has_used_tensorflow_is_told_the_gpu_that_it_really_has(monkeypatch):
    tf = import_tensorflow()
    tf.constant(0.0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
    for name in ("list_physical_devices", "get_visible_devices"):
        monkeypatch.setattr(tf.config, name, lambda kind: ["first", "second"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: {"device_name": gpu})
    monkeypatch.setattr(tf.config.experimental, "enable_op_determinism", lambda: None)
    assert claim_device(1, threads=13).description == "GPU 6 (first)"


@pytest.mark.parametrize(
    ("second", "obstacle"),
    [
        (RankResources(True, "a:1", 2, GB), None),
        (RankResources(True, "b:0", 1, 0), None),  # alone on its host, it needs no shared memory
        (RankResources(True, None, 2, GB), "rank 1 has no GPU"),
        (RankResources(True, "a:0", 2, GB), "ranks 0 and 1 both use GPU a:0"),
        (RankResources(False, "a:1", 2, GB), "install-horovod --nccl"),
        (RankResources(True, "a:1", 2, 64 * 2**20), "64 MB free on rank 1. For NCCL, give Docker --shm-size"),
    ],
)
def test_nccl_is_only_used_where_it_can_work(second, obstacle):
    answer = nccl_obstacle([RankResources(True, "a:0", 2, GB), second])
    if obstacle is None:
        assert answer is None
    else:
        assert obstacle in answer
