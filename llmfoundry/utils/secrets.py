"""Finds the access tokens, keys and passwords in settings and in URLs, so that they are never stored or sent."""

import re
from collections.abc import Callable, Mapping
from typing import Any

REDACTED = "***"

# The schema has no key for a secret, but these sections are passed on to other libraries, or hold anything.
_OPEN_SECTIONS = {"config_overrides", "hf_kwargs", "init_kwargs", "kwargs", "metadata", "storage_options", "tags"}
# Only some names that end in "token" or "key" are secret: `eos_token` and `label_key` are not.
_SECRET_NAME = re.compile(
    r"token|key|auth|sig|cookies?"
    r"|.*(password|passwd|passphrase|secret|credentials?|authorization|signature|connection_?string)"
    r"|.*(access|account|api|private|secret|subscription|wandb)[_-]?key"
    r"|.*(access|api|auth|bearer|github|hf|hub|private|refresh|sas|security|session|tracking)[_-]?token",
    re.IGNORECASE,
)
_URL = re.compile(r"(?<![a-z0-9+.-])[a-z][a-z0-9+.-]*://\S+", re.IGNORECASE)
# A password before the host, a token in place of an HTTP user, or the value of a query parameter.
_MAY_BE_SECRET_IN_URL = re.compile(
    r"(://[^/:@]*:)(?P<password>[^/]+)(?=@)|(https?://)(?P<user>[^/:@]+)(?=@)|[?&](?P<name>[\w-]+)=(?P<value>[^&#:]+)"
)

Replace = Callable[[str, str, bool], str]
"""Takes a setting's dotted key, its secret, and whether the secret is the whole value. Returns the replacement."""


def replace_secrets(value: Any, replace: Replace, key: str = "") -> Any:
    """Returns a copy of nested or flat settings in which each secret is replaced."""
    if isinstance(value, Mapping | list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        copy = {name: replace_secrets(item, replace, f"{key}.{name}".lstrip(".")) for name, item in items}
        return copy if isinstance(value, Mapping) else list(copy.values())
    if not isinstance(value, str) or not value:
        return value
    if _is_secret_key(key):
        return replace(key, value, True)
    if _URL.fullmatch(value):
        return _replace_in_url(value, lambda secret: replace(key, secret, False))
    return value


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return replace_secrets(settings, lambda *_: REDACTED)


def redact_urls(text: str) -> str:
    """Hides the secrets of each URL in a message or a file name."""
    if "://" not in text:
        return text
    return _URL.sub(lambda url: _replace_in_url(url[0], lambda _: REDACTED), text)


def _is_secret_key(key: str) -> bool:
    is_in_open_section = False
    for name in key.split("."):
        if is_in_open_section and _SECRET_NAME.fullmatch(name):
            return True
        is_in_open_section = is_in_open_section or name in _OPEN_SECTIONS
    return False


def _replace_in_url(url: str, replace: Callable[[str], str]) -> str:
    def without_secret(match: re.Match[str]) -> str:
        if match["name"] and not _SECRET_NAME.fullmatch(match["name"]):
            return match[0]
        secret = match["password"] or match["user"] or match["value"]
        return match[0].removesuffix(secret) + replace(secret)

    return _MAY_BE_SECRET_IN_URL.sub(without_secret, url)
