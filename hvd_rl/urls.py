"""Tells URLs from paths, and keeps credentials out of them."""

import os
import re
from pathlib import PurePath

from hvd_rl.errors import InputError
from hvd_rl.masking import scrubbed

_SCHEME = re.compile(r"(?:\w+::)*[a-zA-Z][a-zA-Z0-9+]+://")
# A secret key may hold slashes. In other schemes a name alone before the @ is a user or a container.
_PASSWORD = re.compile(r"(\w\w:/{1,2})[^/\s:]*:\S*@|((?:https?|s3a?|gc?s):/{1,2})[^/\s]*@", re.IGNORECASE)
_QUERY = re.compile(r"(\w\w:/\S*?\?)[\w-]+=[^\s'\"]*")
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|KEY(_ID)?$|CONNECTION_STRING", re.IGNORECASE)
_SHORTEST_SECRET = 8


def url_of(name: str | os.PathLike[str]) -> str | None:
    """Returns `name` as a URL with its scheme in lower case, or None if it is a local path."""
    text = os.fspath(name)
    if isinstance(name, PurePath) and not os.path.lexists(text.partition("/")[0]):
        # A `Path` has merged the slashes after the scheme into one.
        slashes = "///" if text.startswith("file:") else "//"
        text = re.sub(r"^([\w+:]+:)/", rf"\1{slashes}", text)
    scheme = _SCHEME.match(text)
    if scheme is None:
        return None
    return scheme.group().lower() + text[scheme.end() :]


def require_local_run(run: str | os.PathLike[str]) -> None:
    if url := url_of(run):
        raise InputError(
            f"--run takes a folder on this host. To keep the run in object storage, name such a folder and add "
            f"checkpoint.mirror={redacted(url)}"
        )


def require_local_output(out: os.PathLike[str]) -> None:
    if url := url_of(out):
        raise InputError(
            f"{redacted(url)}: output goes to this host's disk. Write it there, and then copy it."
        )


def require_no_credentials(url: str, place: str = "", *, query_is_safe: bool = False) -> None:
    """Raises InputError if the URL holds a password or a query, because a run stores and shows its settings.

    The message begins with `place`, such as a config key.
    """
    if _PASSWORD.search(url) or (_QUERY.search(url) and not query_is_safe):
        prefix = f"{place}: " if place else ""
        raise InputError(
            f"{prefix}{redacted(url)}: a URL may hold no password, key or signed query. "
            "Credentials belong in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )


def without_credentials(message: str) -> str:
    """Returns a storage client's message with the environment's secrets, and those in URLs, masked.

    Such a message may quote the endpoint, a signed request or a key that the client could not use.
    """
    secrets = (value.strip() for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, "***")
    return redacted(message)


def redacted(text: str) -> str:
    """Returns the text with `***` in place of the password and the query of each URL in it, and of known secrets."""
    return _QUERY.sub(r"\1***", _PASSWORD.sub(r"\1\2***@", scrubbed(text)))
