"""Prepares a dataset of the TFDS catalogue. TFDS may download it, which happens only when it is named so."""

import re
from pathlib import Path

from filelock import FileLock

from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.config.cache_folder import cache_folder
from hvd_rl.errors import InputError

SCHEME = "tfds:"


def prepare_by_name(name: str) -> Path:
    """Returns the local folder of `tfds:name/config:version`, under `TFDS_DATA_DIR`. It is prepared if missing."""
    wanted = name.removeprefix(SCHEME)
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?", wanted):
        raise InputError(f"{name}: a TFDS dataset is written {SCHEME}name, or {SCHEME}name/config:version.")
    import_tensorflow()
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(wanted, try_gcs=False)
        if "steps" not in builder.info.features:
            raise InputError(f"{name}: has no `steps`, so it is not in the RLDS format.")
        if not builder.is_prepared():
            cache_folder().mkdir(parents=True, exist_ok=True)
            # All the ranks of a host get here at once.
            with FileLock(cache_folder() / "tfds.lock"):
                builder.download_and_prepare()
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(f"{name}: TFDS needs the package {error.name or error} to prepare it.") from None
    except tfds.core.DatasetNotFoundError:
        raise InputError(f"{name}: is neither in the TFDS catalogue nor under TFDS_DATA_DIR.") from None
    except Exception as error:
        lines = str(error).strip().splitlines()
        cause = lines[0] if lines else type(error).__name__
        raise InputError(f"{name}: TFDS could not prepare it: {cause}") from error
    return Path(builder.data_dir)
