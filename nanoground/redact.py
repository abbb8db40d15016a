"""Flags as they may be stored or shown: without passwords and keys."""

import re
from typing import Any

MASK = "***"
_SECRETS = (  # in each, what follows the group
    r"(://[^\s?]*\?)(?!api-version=[\w-]+(?:\s|$))\S+",  # a URL's query, unless that is just Azure's version
    r"(://|^(?=[^\s:/]+:[^\s:/]+@))\S+(?=@)",  # its user and password
    r"((?:KEY|TOKEN|SECRET|PASSWORD)=|--[\w-]*(?:api.key|token|secret|password)[= ])(?:'[^']*'|[^\s,]+)",
    r"\b()(?:sk-[\w-]{24,}|hf_[A-Za-z0-9]{30,})",  # keys that are known by their shape
)


def without_secrets(value: Any) -> Any:
    """Any JSON value, with MASK in the place of each secret. A text that holds MASK cannot be used again."""
    if isinstance(value, dict):
        return {key: without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(inner) for inner in value]
    for secret in _SECRETS if isinstance(value, str) else ():
        value = re.sub(secret, rf"\g<1>{MASK}", value)
    return value
