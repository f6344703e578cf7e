import pytest
from hypothesis import settings

from hvd_rl.cluster.devices import claim_device

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
claim_device(0, 1)  # before any test file imports TensorFlow with other settings


@pytest.fixture(autouse=True)
def _own_cache(request, tmp_path_factory, monkeypatch):
    if "slow" not in request.keywords:  # the slow ones reuse the Horovod wheel
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
