"""Downloads that go on where they stopped. A file gets its name only once it is whole and checked."""

import hashlib
import os
import re
import time
import zipfile
from functools import cache
from pathlib import Path

from tqdm import tqdm

from nanoground.errors import UserError
from nanoground.writing import locked

ATTEMPTS = 5  # in a row that bring no new byte
RETRY_SECONDS = 2.0


class _BadReply(Exception):
    """The server answered, but not with the rest of the file. Another attempt may do better."""


def download(
    url: str, path: Path, headers: dict[str, str] | None = None, size: int | None = None, sha256: str | None = None
) -> Path:
    """Fetch `url` to `path`, unless it is there. The hub's own client starts a large file afresh on every run.

    `size` and `sha256` are what the file must have, where they are known.
    """
    import requests

    if path.exists():
        return path
    partial, version = path.with_name(f"{path.name}.part"), path.with_name(f"{path.name}.etag")
    with locked(path.with_name(f".{path.name}.lock")):
        failures = furthest = 0
        while not path.exists():
            try:
                _fetch_rest(url, partial, version, headers or {}, size)
                if fault := _fault(partial, path.suffix, sha256):
                    partial.unlink()
                    raise UserError(f"cannot download {url} ({fault}). Run again to fetch it afresh.")
                partial.replace(path)
            except (requests.RequestException, _BadReply) as error:
                have = partial.stat().st_size if partial.exists() else 0
                failures, furthest = (0, have) if have > furthest else (failures + 1, furthest)
                response = error.response if isinstance(error, requests.HTTPError) else None
                status = response.status_code if response is not None else 0
                if failures >= ATTEMPTS or status in (400, 401, 403, 404, 410):
                    kind = str(error) if isinstance(error, _BadReply) else type(error).__name__
                    cause = f"HTTP {status}" if status else kind
                    raise UserError(f"cannot download {url} ({cause}). Run again to go on from here.") from None
                time.sleep(RETRY_SECONDS * failures)
        version.unlink(missing_ok=True)
    return path


def _fault(file: Path, suffix: str, sha256: str | None) -> str | None:
    if not sha256:
        return "what came is not a whole zip archive" if suffix == ".zip" and not zipfile.is_zipfile(file) else None
    with open(file, "rb") as data:
        return None if hashlib.file_digest(data, "sha256").hexdigest() == sha256 else "its SHA-256 is not as listed"


def _fetch_rest(url: str, partial: Path, version: Path, headers: dict[str, str], size: int | None) -> None:
    import requests

    have = partial.stat().st_size if partial.exists() else 0
    headers = headers | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        content_range = response.headers.get("Content-Range", "")
        if response.status_code == 416:
            if content_range == f"bytes */{have}":
                return  # it was whole already
            partial.unlink(missing_ok=True)
            raise _BadReply("the file has changed on the server")
        response.raise_for_status()
        # Before anything is written, so that an error page does not cost the bytes that came earlier.
        if size is None and response.headers.get("Content-Type", "").startswith("text/html"):
            raise _BadReply("the server sent a web page, not the file")
        length = "" if response.headers.get("Content-Encoding") else response.headers.get("Content-Length", "")
        stated = length if response.status_code == 200 else content_range.rpartition("/")[2]
        total = int(stated) if stated.isdigit() else size
        if size is not None and total != size:
            raise _BadReply(f"the server offers {total:,} bytes, but the file has {size:,}; is it an error page?")
        etag = response.headers.get("ETag", "")
        if response.status_code == 200:
            have = 0
            version.write_text(etag)
        elif not content_range.startswith(f"bytes {have}-") or (version.exists() and version.read_text() != etag):
            partial.unlink(missing_ok=True)
            raise _BadReply("the file has changed on the server")
        with (
            open(partial, "ab" if have else "wb") as file,
            tqdm(desc=partial.stem, initial=have, total=total, unit="B", unit_scale=True, disable=None) as bar,
        ):
            for chunk in response.iter_content(1 << 16):
                bar.update(file.write(chunk))
    if total is not None and partial.stat().st_size != total:
        raise _BadReply(f"it ended after {partial.stat().st_size:,} of {total:,} bytes")


class HubRepo:
    """The files of a data set on the Hugging Face hub, fetched one by one into `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.endpoint = os.environ.get("HF_ENDPOINT")
        self.files = cache(self._list)

    def _list(self) -> dict[str, tuple[int, str | None]]:
        """Each file's size, and the SHA-256 of a large one."""
        from huggingface_hub import HfApi, RepoFile

        try:
            tree = HfApi(endpoint=self.endpoint).list_repo_tree(self.name, repo_type="dataset", recursive=True)
            return {f.path: (f.size, f.lfs.sha256 if f.lfs else None) for f in tree if isinstance(f, RepoFile)}
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            raise UserError(f"{self.name}: no such path, and the hub does not list it ({brief(error)})") from None

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise UserError(f"{self.name} lists a file outside itself: {file}")
        if (self.folder / file).exists():
            return self.folder / file
        if file not in self.files():
            raise UserError(f"{self.name} on the hub has no file {file}")
        url = hf_hub_url(self.name, file, repo_type="dataset", endpoint=self.endpoint)
        return download(url, self.folder / file, build_hf_headers(), *self.files()[file])


def is_hub_name(name: str) -> bool:
    """Whether this reads as `owner/name`, and not as a path, existing or mistyped."""
    if os.path.exists(name) or os.path.isdir(name.partition("/")[0]):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not re.search(r"\.(jsonl?|gz|parquet|[ct]sv)$", name)


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
