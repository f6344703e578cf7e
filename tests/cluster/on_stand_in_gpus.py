"""Under horovodrun: places ranks on logical CPU devices that are shown to them as 0, 1 and 4 GPUs."""

import os
from unittest import mock

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from tests.support.result import hand_over

os.environ.pop("CUDA_VISIBLE_DEVICES", None)
ranks, tf = Ranks(detect_launcher()), import_tensorflow()
claim_device(ranks.local_rank, 1)
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 5)
host, *stand_ins = (device.name for device in tf.config.list_logical_devices("CPU"))


def claim(gpus):
    """The placement, and the device that TensorFlow was told to keep."""
    visible = list(gpus)
    with (
        mock.patch.multiple(
            tf.config,
            list_physical_devices=lambda kind: gpus,
            get_visible_devices=lambda kind: visible,
            set_visible_devices=lambda device, kind: visible.__setitem__(slice(None), [device]),
        ),
        mock.patch.multiple(
            tf.config.experimental, set_memory_growth=mock.DEFAULT, get_device_details=lambda device: {}
        ),
    ):
        placement = claim_device(ranks.local_rank, 1)
    assert len(visible) <= 1
    return placement, visible[0] if visible else host


def outcome(count):
    placement, device = claim(stand_ins[:count])
    way = ranks.choose_reduction(placement)

    @tf.function
    def update():
        with tf.device(device):
            own = tf.identity(10.0**ranks.rank)
            return ranks.sum(own)

    graph = update.get_concrete_function().graph
    (reduction,) = [step for step in graph.get_operations() if step.type == "HorovodAllreduce"]
    numbers = {"device": int(device[-1]), "reduced_on": int(reduction.device[-1]), "sum": float(update())}
    return ranks.gather(numbers | {"on_gpu": placement.on_gpu, "way": way})


outcomes = {count: outcome(count) for count in (0, 1, 4)}
if ranks.rank == 0:
    hand_over(outcomes)
