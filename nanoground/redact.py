"""Masks passwords and keys in flags, before the flags are stored or shown."""

import re
from typing import Any

MASK = "***"
# Each pattern's first group is kept, and the rest of its match is the secret.
_SECRETS = (
    r"(://[^\s?]*\?)(?!api-version=[\w-]+(?:\s|$))\S+",  # a URL's query, unless that is just Azure's version
    r"(://|^(?=[^\s:/]+:[^\s:/]+@))\S+(?=@)",  # a URL's user and password
    r"((?:KEY|TOKEN|SECRET|PASSWORD)=|--[\w-]*(?:api.key|token|secret|password)[= ])(?:'[^']*'|[^\s,]+)",
    r"\b()(?:sk-[\w-]{24,}|hf_[A-Za-z0-9]{30,})",  # keys that are known by their shape
)


def without_secrets(value: Any) -> Any:
    """Returns a copy of a JSON value in which MASK replaces each password and key, at any depth.

    A text that holds MASK has lost its secret, and cannot be used again.
    """
    if isinstance(value, dict):
        return {key: without_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    if isinstance(value, str):
        for pattern in _SECRETS:
            value = re.sub(pattern, rf"\g<1>{MASK}", value)
    return value
