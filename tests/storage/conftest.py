"""Makes the fixture of a bucket on loopback available here."""

from tests.support.bucket import bucket  # noqa: F401
