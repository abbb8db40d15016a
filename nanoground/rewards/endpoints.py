"""Makes the client of an OpenAI-compatible server, such as a judge or vLLM, and names the causes of its failures."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote_plus, urlsplit
from urllib.request import getproxies, proxy_bypass

from nanoground.errors import UserError, require
from nanoground.redact import MASK, without_secrets


def openai_client(url: str, flag: str, key_env: str, timeout: float, retries: int) -> Any:
    """Returns an `openai` client for the URL that `flag` gave, with the key in the environment variable `key_env`.

    The client tries again after a time-out, a lost connection, and HTTP 408, 409, 429 or 5xx.
    """
    openai = require("openai", flag)
    key = os.environ.get(key_env, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"the key in ${key_env} holds a line break or a character that is not ASCII")
    url_parts = _split_url(_unmasked(url, flag), flag)
    base_path = url_parts.path.rstrip("/").removesuffix("/chat/completions")
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # at INFO it shows each request's URL
    with _without_openai_variables():
        return openai.OpenAI(
            base_url=url_parts._replace(path=base_path, query="").geturl(),
            default_query=dict(parse_qsl(url_parts.query)),
            api_key=key or "none",  # the library insists on one
            timeout=timeout,
            max_retries=retries,
        )


@contextmanager
def _without_openai_variables() -> Iterator[None]:
    """Hides every $OPENAI_… variable during the block.

    A new client reads keys, ids and headers from them, and would send those to whichever server it is made for.
    """
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("OPENAI_")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _unmasked(url: str, flag: str) -> str:
    """Returns the URL with its password or key. A whole URL is also saved in the flag's variable, such as $JUDGE_URL.

    A resumed run and a background evaluation get the flag with its secrets masked. For a masked URL, this returns the
    variable's value, and raises if that is not the same URL.
    """
    variable = flag.removeprefix("--").upper()
    if MASK not in url:
        os.environ[variable] = url
    elif without_secrets(os.environ.get(variable)) != url:
        raise UserError(f"the password or key in {flag} {url} is never stored. Give the flag again, or set ${variable}")
    return os.environ[variable]


def _split_url(url: str, flag: str) -> SplitResult:
    """Returns the parts of an HTTP URL. Raises UserError for anything else."""
    with suppress(ValueError):  # as for a port that is no number
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise UserError(f"{flag} must begin with http:// or https://, a host and perhaps a port")


class CallFailed(Exception):
    """A call to a server that gave no usable reply. Its message is the cause, and holds no secret."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status  # of HTTP; 0 if no reply came
        self.refused = 300 <= status < 500 and status not in (408, 409, 429)  # the same request would fail again


@contextmanager
def named_failures(client: Any, key_env: str) -> Iterator[None]:
    """Wraps an API call and the reading of its reply, and turns their errors into a CallFailed with the cause."""
    from openai import APIConnectionError, APIStatusError

    proxy_note = _proxy_note(client.base_url)
    try:
        yield
    except APIConnectionError as error:
        raise CallFailed(type(error.__cause__ or error).__name__ + proxy_note) from None
    except APIStatusError as error:
        status = error.status_code
        is_about_the_key = status in (401, 403)  # the server's own text may then show a part of it
        cause = f"check the key in ${key_env}" if is_about_the_key else _excerpt(error.response.text, client)
        raise CallFailed(f"HTTP {status}: {cause}{proxy_note}", status) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CallFailed(f"a reply that is not this API's{proxy_note}", 200) from None


def _proxy_note(url: Any) -> str:
    """Returns a few words for the end of a message if requests to this URL go through a proxy, else nothing."""
    has_proxy = {url.scheme, "all"} & getproxies().keys()
    if has_proxy and not proxy_bypass(url.host):
        return f", through the proxy in ${url.scheme}_proxy or $all_proxy; $no_proxy bypasses it"
    return ""


def _excerpt(reply: str, client: Any) -> str:
    """Returns the start of a server's error text in one line, with the client's secrets masked.

    An HTML page is not quoted, but only named as such.
    """
    text = " ".join(reply.split())
    for secret in client.api_key, client.base_url.password, *client.default_query.values():
        if secret:
            text = text.replace(secret, MASK).replace(quote_plus(secret), MASK)
    if text.startswith("<"):
        return "an HTML page, as from a proxy or a login"
    return repr(text[:300])[1:-1]  # which escapes control characters
