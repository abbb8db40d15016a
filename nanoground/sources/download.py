"""Downloads files, and resumes where an earlier run stopped. A file gets its name only once it is whole and checked."""

import os
import re
import time
import zipfile
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tqdm import tqdm

from nanoground import reading
from nanoground.errors import UserError
from nanoground.writing import locked

if TYPE_CHECKING:
    from requests import Response

ATTEMPTS = 5  # A download gives up after this many attempts in a row that bring no new byte.
RETRY_SECONDS = 2.0
_WHOLE_FILE = 200  # The server ignored our Range header, or we sent none.
_RANGE_NOT_SATISFIABLE = 416
_HOPELESS_STATUSES = (400, 401, 403, 404, 410)


class _BadReply(Exception):
    """The server answered, but not with the rest of the file. Another attempt may do better."""


def download(
    url: str, path: Path, headers: dict[str, str] | None = None, size: int | None = None, sha256: str | None = None
) -> Path:
    """Fetches `url` to `path`, unless that file exists, and returns `path`. It resumes and retries as needed.

    `size` and `sha256` are what the file must have, where they are known. The hub's own client is not used, since it
    starts a large file afresh on every run.
    """
    import requests

    if path.exists():
        return path
    partial = path.with_name(f"{path.name}.part")
    etag_file = path.with_name(f"{path.name}.etag")
    with locked(path.with_name(f".{path.name}.lock")):
        failures = 0
        most_bytes = 0
        while not path.exists():
            try:
                _fetch_rest(url, partial, etag_file, headers or {}, size)
                damage = _damage(partial, path.suffix, sha256)
                if damage:
                    partial.unlink()
                    raise UserError(f"cannot download {url} ({damage}). Run again to fetch it afresh.")
                partial.replace(path)
            except (requests.RequestException, _BadReply) as error:
                if _size_of(partial) > most_bytes:
                    most_bytes = _size_of(partial)
                    failures = 0
                else:
                    failures += 1
                if failures >= ATTEMPTS or _http_status(error) in _HOPELESS_STATUSES:
                    raise UserError(f"cannot download {url} ({_cause(error)}). Run again to go on from here.") from None
                time.sleep(RETRY_SECONDS * failures)
        etag_file.unlink(missing_ok=True)
    return path


def _size_of(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


def _http_status(error: Exception) -> int | None:
    """Returns the HTTP status that caused the error, or None if it is an error of another kind."""
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code
    return None


def _cause(error: Exception) -> str:
    """Returns a few words on why an attempt failed, for the user's message."""
    status = _http_status(error)
    if status:
        return f"HTTP {status}"
    return str(error) if isinstance(error, _BadReply) else type(error).__name__


def _damage(file: Path, suffix: str, sha256: str | None) -> str | None:
    """Returns what is wrong with a finished download, or None. Without a checksum, only a zip can be checked."""
    if sha256 and reading.sha256(file) != sha256:
        return "its SHA-256 is not as listed"
    if not sha256 and suffix == ".zip" and not zipfile.is_zipfile(file):
        return "what came is not a whole zip archive"
    return None


def _fetch_rest(url: str, partial: Path, etag_file: Path, headers: dict[str, str], size: int | None) -> None:
    """Makes one attempt to append the missing bytes to `partial`, and raises if that file is still not whole.

    `etag_file` remembers the server's version of the file, so that bytes of two versions are never joined.
    """
    import requests

    start = _size_of(partial)
    headers = headers | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        content_range = response.headers.get("Content-Range", "")
        if response.status_code == _RANGE_NOT_SATISFIABLE:
            if content_range == f"bytes */{start}":
                return  # The file was whole already.
            partial.unlink(missing_ok=True)
            raise _BadReply("the file has changed on the server")
        response.raise_for_status()
        # This check comes before any writing, so that an error page does not cost the bytes that came earlier.
        total = _checked_size(response, size)

        etag = response.headers.get("ETag", "")
        if response.status_code == _WHOLE_FILE:
            start = 0
            etag_file.write_text(etag)
        else:
            is_same_version = not etag_file.exists() or etag_file.read_text() == etag
            if not is_same_version or not content_range.startswith(f"bytes {start}-"):
                partial.unlink(missing_ok=True)
                raise _BadReply("the file has changed on the server")
        with (
            open(partial, "ab" if start else "wb") as file,
            tqdm(desc=partial.stem, initial=start, total=total, unit="B", unit_scale=True, disable=None) as bar,
        ):
            for chunk in response.iter_content(1 << 16):
                file.write(chunk)
                bar.update(len(chunk))
    if total is not None and partial.stat().st_size != total:
        raise _BadReply(f"it ended after {partial.stat().st_size:,} of {total:,} bytes")


def _checked_size(response: "Response", expected_size: int | None) -> int | None:
    """Returns the whole file's size in bytes, if it is known.

    Raises _BadReply if the reply states another size than `expected_size`. If no size is expected, it raises for HTML.
    """
    if expected_size is None and response.headers.get("Content-Type", "").startswith("text/html"):
        raise _BadReply("the server sent a web page, not the file")
    if response.status_code != _WHOLE_FILE:
        stated_size = response.headers.get("Content-Range", "").rpartition("/")[2]
    elif response.headers.get("Content-Encoding"):
        stated_size = ""  # Content-Length counts the compressed bytes.
    else:
        stated_size = response.headers.get("Content-Length", "")
    size = int(stated_size) if stated_size.isdigit() else expected_size
    if expected_size is not None and size != expected_size:
        raise _BadReply(f"the server offers {size:,} bytes, but the file has {expected_size:,}; is it an error page?")
    return size


class HubFile(NamedTuple):
    """What the hub lists about a file. Only a large file has a checksum there."""

    size: int
    sha256: str | None


class HubRepo:
    """A data set on the Hugging Face hub, whose files are fetched one by one into `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.endpoint = os.environ.get("HF_ENDPOINT")
        self.files = cache(self._list_files)

    def _list_files(self) -> dict[str, HubFile]:
        """Asks the hub for the data set's files, and returns them by their paths."""
        from huggingface_hub import HfApi, RepoFile

        try:
            entries = HfApi(endpoint=self.endpoint).list_repo_tree(self.name, repo_type="dataset", recursive=True)
            files = [entry for entry in entries if isinstance(entry, RepoFile)]
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            raise UserError(f"{self.name}: no such path, and the hub does not list it ({brief(error)})") from None
        return {file.path: HubFile(file.size, file.lfs.sha256 if file.lfs else None) for file in files}

    def fetch(self, file: str) -> Path:
        """Returns the local path of one of the data set's files, which is downloaded first if it is not there."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise UserError(f"{self.name} lists a file outside itself: {file}")
        path = self.folder / file
        if path.exists():
            return path
        if file not in self.files():
            raise UserError(f"{self.name} on the hub has no file {file}")
        url = hf_hub_url(self.name, file, repo_type="dataset", endpoint=self.endpoint)
        listed = self.files()[file]
        return download(url, path, build_hf_headers(), listed.size, listed.sha256)


def is_hub_name(name: str) -> bool:
    """Returns whether `name` reads as the hub's `owner/name`, and not as a local path, existing or mistyped."""
    first_folder = name.partition("/")[0]
    if os.path.exists(name) or os.path.isdir(first_folder):
        return False
    if re.search(r"\.(jsonl?|gz|parquet|[ct]sv)$", name):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def brief(error: BaseException) -> str:
    """Returns an exception's type and the start of its message, in one short line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
