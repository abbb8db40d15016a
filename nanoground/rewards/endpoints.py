"""The client of an OpenAI-compatible server, a judge's or vLLM's, and its failures named by cause."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, quote_plus, urlsplit
from urllib.request import getproxies, proxy_bypass

from nanoground.errors import UserError, require
from nanoground.redact import MASK, without_secrets


def openai_client(url: str, flag: str, key_env: str, timeout: float, retries: int) -> Any:
    """It tries again after a time-out, a lost connection, and HTTP 408, 409, 429 or 5xx."""
    openai, key = require("openai", flag), os.environ.get(key_env, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"the key in ${key_env} holds a line break or a character that is not ASCII")
    # A resumed run and an evaluation in the background get the flag masked, and the whole URL from the environment.
    variable = flag.removeprefix("--").upper()
    if MASK in url and without_secrets(os.environ.get(variable)) != url:
        raise UserError(f"the password or key in {flag} {url} is never stored. Give the flag again, or set ${variable}")
    url = os.environ[variable] = os.environ[variable] if MASK in url else url
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # at INFO it shows each request's URL
    try:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise UserError(f"{flag} must begin with http:// or https://, a host and perhaps a port") from None
    return openai.OpenAI(
        base_url=parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions"), query="").geturl(),
        default_query=dict(parse_qsl(parts.query)),
        api_key=key or "none",  # without one it would send $OPENAI_API_KEY, to whatever server this is
        timeout=timeout,
        max_retries=retries,
    )


class CallFailed(Exception):
    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status  # 0 if no reply came
        self.refused = 300 <= status < 500 and status not in (408, 409, 429)  # the same request would fail again


@contextmanager
def named_failures(client: Any, key_env: str) -> Iterator[None]:
    """Around a call and the reading of its reply. A cause quotes neither the key nor the URL."""
    from openai import APIConnectionError, APIStatusError

    url = client.base_url
    proxied = {url.scheme, "all"} & getproxies().keys() and not proxy_bypass(url.host)
    proxy = f", through the proxy in ${url.scheme}_proxy or $all_proxy; $no_proxy bypasses it" if proxied else ""
    try:
        yield
    except APIConnectionError as error:
        raise CallFailed(type(error.__cause__ or error).__name__ + proxy) from None
    except APIStatusError as error:
        status, text = error.status_code, " ".join(error.response.text.split())
        for secret in filter(None, (client.api_key, url.password, *client.default_query.values())):
            text = text.replace(secret, MASK).replace(quote_plus(secret), MASK)
        if status in (401, 403):  # their text may show a part of the key
            text = f"check the key in ${key_env}"
        text = "an HTML page, as from a proxy or a login" if text.startswith("<") else repr(text[:300])[1:-1]
        raise CallFailed(f"HTTP {status}: {text}{proxy}", status) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CallFailed(f"a reply that is not this API's{proxy}", 200) from None
