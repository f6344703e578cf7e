from tests.support.bucket import bucket  # noqa: F401
