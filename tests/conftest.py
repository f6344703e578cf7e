import os

import pytest
from hypothesis import settings

from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.tensorflow_import import import_tensorflow

# No test, and no process that it starts, may ask a cloud's metadata server who it is.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
claim_device(0, 1)  # before any test file imports TensorFlow with other settings
import_tensorflow().constant(0)  # which this fixes


@pytest.fixture(autouse=True)
def _own_cache(request, tmp_path_factory, monkeypatch):
    if "slow" not in request.keywords:  # the slow ones reuse the Horovod wheel
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
