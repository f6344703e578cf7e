"""Recognises keys and passwords, and keeps those that this process knows out of its messages."""

import json
import re
from collections.abc import Callable

MASK = "***"
REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}", re.ASCII)

# These match the end of a name, once it is written as lower-case words with `_` between them.
_PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|passcode|(^|_)(pwd|pw|pass))s?$")
_KEY_NAME = re.compile(
    r"(api|access|secret|private|licen[cs]e|auth|account|client|app|subscription|signing|encryption|consumer)"
    r"_?keys?(_id)?$|(^|_)authorization$"
)
_TOKEN_NAME = re.compile(r"(token|secrets?|credentials?|(^|_)(api_tokens|auth|bearer|cookies?|creds|jwt))$")
_VOCABULARY_NAME = re.compile(r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special)_token$")
# A name such as `obs_key` or `openai_key`, of which only the value tells.
_UNCLEAR_NAME = re.compile(r"(^|_)(key|sig|signature)$")
_SHORTEST_TOKEN = 6
_SHORTEST_UNCLEAR_KEY = 12
_FIELD_NAME = re.compile(r"[A-Za-z_/. ]+(\d{1,3}[A-Za-z_/. ]*){0,2}")
_FILE_NAME = re.compile(r"[\w/.~ -]+\.(json|pem|ya?ml|toml|txt|key|ini)")
# What providers begin their keys with.
_ISSUED_KEY = re.compile(
    r"(sk-|[sr]k_(live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abps]-|AIza)[\w-]{20,}|hf_[A-Za-z0-9]{30,}"
    r"|(AKIA|ASIA)[A-Z0-9]{16}|eyJ[\w-]+\.[\w-]+\.[\w-]+|Bearer \S{8,}|-----BEGIN [A-Z ]*PRIVATE KEY-----.*",
    re.DOTALL,
)
# The password of a URL, which may hold an `@`, or a token that stands where the user's name would.
_URL_PASSWORD = re.compile(
    r"://[^/\s:@]*:(?!\d+[/?])(?P<secret>[^\s?]{1,500})@|https?://(?P<token>[\w-]{16,})@"
)
# The password of `user/password@host:port`, as Oracle has it, or of `user:password@` without a scheme.
_LOGIN_PASSWORD = re.compile(
    r"(?:^|(?<=[\s=:]))[\w.-]{1,80}+[/:](?!//)(?P<secret>[^\s/]{1,500})"
    r"(?<!:)@(?=//|\(|(?:tcp|unix)\(|[\w.-]+:\d{2,5}\b)"
)
# The token of a header that is given as text, or in the path of a chat service's URL.
_PLACED_TOKEN = re.compile(
    r"(?:(?i:authorization): ?\w+ |hooks\.slack\.com/\w+/|/api/webhooks/|api\.telegram\.org/bot)"
    r"(?P<secret>[\w/+=:.~-]{8,})"
)
# By name and by looks, the values that are secret as a whole: a webhook's URL, and a login at a database's alias.
_SECRET_FORMS = (
    (re.compile(r"web_?hook"), re.compile(r"https?://\S+/\S*[\w-]{16,}\S*")),
    (re.compile(r"(^|_)(dsn|oracle|conn|connect|connection|login)(_|$)"), re.compile(r"\w+/[^\s/]+@\w+")),
)
# A `name=value` in a URL's query, a connection string or a command line, or a member of JSON text.
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]{1,80}+)(?:=|(?<=--password) |(?<=--token) |(?<=--api-key) |\": ?)"
    r"(?=(?P<secret>\{(?:[^}]|\}\}){0,4096}\}(?=;|$)|'[^']*'|\"[^\"]*\"|[^\s&;'\"]{1,4096}))"
)
# An HTTP header as a line of text, or as curl takes it.
_HEADER = re.compile(
    r"(?:^|(?<=['\"]))(?P<name>[\w-]{1,80}+): *(?P<secret>[^\s'\"][^\r\n'\"]{0,4096})", re.MULTILINE
)
_SHORTEST_SCRUBBED = 4

_known_secrets: dict[str, str] = {}  # each with what a message shows in its place


def name_words(name: str) -> str:
    """Returns a name such as `X-Api-Key` or `apiKey` as lower-case words with `_` between them."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return re.sub(r"[^a-z0-9]+", "_", spaced.lower()).strip("_")


def names_secret(name: str) -> bool:
    """Returns whether a setting or a variable of this name holds a key or a password."""
    words = name_words(name).rstrip("_0123456789")
    is_token = _TOKEN_NAME.search(words) and not _VOCABULARY_NAME.search(words)
    return bool(is_token or _PASSWORD_NAME.search(words) or _KEY_NAME.search(words))


def is_secret(name: str, value: object) -> bool:
    """Returns whether the whole of a value is a key or a password, by its name and its looks."""
    words = name_words(name).rstrip("_0123456789")
    if type(value) is int:
        return bool(_PASSWORD_NAME.search(words)) and not words.endswith("pass")
    if not isinstance(value, str) or not value or _FILE_NAME.fullmatch(value):
        return False
    if _ISSUED_KEY.fullmatch(value) or _KEY_NAME.search(words):
        return True
    if _PASSWORD_NAME.search(words) and not words.endswith("pass"):
        return True
    if any(names.search(words) and looks.fullmatch(value) for names, looks in _SECRET_FORMS):
        return True
    if names_secret(name):
        return len(value) >= _SHORTEST_TOKEN
    is_random = len(value) >= _SHORTEST_UNCLEAR_KEY and not _FIELD_NAME.fullmatch(value)
    return is_random and bool(_UNCLEAR_NAME.search(words))


def replace_inner_secrets(text: str, replacement: Callable[[str, str], str]) -> str:
    """Returns a URL, a connection string or a command with `replacement(name, secret)` for each secret in it."""
    spans = [
        (*match.span(match.lastgroup or 0), name)
        for pattern, name in [
            (_URL_PASSWORD, "password"),
            (_LOGIN_PASSWORD, "password"),
            (_PLACED_TOKEN, "token"),
        ]
        for match in pattern.finditer(text)
    ]
    for match in [*_ASSIGNMENT.finditer(text), *_HEADER.finditer(text)]:
        if is_secret(match["name"], match["secret"].strip("'\"")):
            spans.append((*match.span("secret"), match["name"]))
    pieces = []
    position = 0
    for start, stop, name in sorted(spans):
        if start >= position:
            pieces += [text[position:start], replacement(name, text[start:stop])]
            position = stop
    return "".join(pieces) + text[position:]


def remember_secret(secret: str, shown: str = MASK) -> None:
    """Makes `scrubbed` show another text in place of this one, also where a message quotes it with escapes."""
    if len(secret) >= _SHORTEST_SCRUBBED:
        for spelling in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]):
            _known_secrets[spelling] = shown


def scrubbed(message: str) -> str:
    """Returns a message without the secrets of the configs that this process has loaded."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        message = message.replace(secret, _known_secrets[secret])
    return message
