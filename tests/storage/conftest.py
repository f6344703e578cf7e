"""Makes the fixtures of a bucket and of a Hub on loopback available here."""

from tests.support.bucket import bucket  # noqa: F401
from tests.support.hub import hub  # noqa: F401
