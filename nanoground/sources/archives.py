"""Unpacks zip archives, and resumes where an earlier run stopped. A folder gets its name only once it is whole."""

import glob
import lzma
import os
import re
import shutil
import subprocess
import sys
import zipfile
import zlib
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from nanoground.errors import UserError, warn
from nanoground.writing import locked

_REST = "rest-of-archive"  # This subfolder takes an archive's files that lie outside the wanted folder.
_END_RECORD = b"PK\x05\x06"  # A zip's closing record starts with these bytes,
_END_RECORD_REACH = 66_000  # and lies within this many bytes of the file's end.
_SEVEN_ZIP_FATAL_ERROR = 2


def seven_zip(archive: str | Path) -> str:
    """Returns the path of the 7-Zip program. If there is none, raises a UserError that says `archive` needs it."""
    for name in ("7zz", "7z", "7za"):
        program = shutil.which(name)
        if program:
            return program
    raise UserError(
        f"{archive} comes in several volumes, which needs 7-Zip: none of 7zz, 7z and 7za is on PATH. "
        "Install it with `apt install 7zip` or `brew install sevenzip`."
    )


def unpack(archive: Path, folder: Path) -> Path:
    """Unpacks a zip archive as `folder`, unless that exists, and returns `folder`.

    If the archive holds a folder of the same name, then that inner folder becomes `folder`. The archive's other files
    then go into the subfolder rest-of-archive/, except for hidden ones, which are dropped.
    """
    if folder.is_dir():
        return folder
    staging = folder.with_name(f".{folder.name}.unpacking")
    with locked(folder.with_name(f".{folder.name}.lock")):
        if folder.is_dir():  # Another run finished while we waited for the lock.
            return folder
        print(f"unpacking {archive} as {folder}", file=sys.stderr)
        staging.mkdir(exist_ok=True)
        extract = _extract_volumes if _has_volumes(archive) else _extract_zip
        listed_sizes = extract(archive, staging)
        files = [path for path in staging.rglob("*") if path.is_symlink() or not path.is_dir()]
        _check_complete(archive, listed_sizes, files)

        inner = find_folder(staging, folder.name) or staging
        outside = [path.relative_to(staging) for path in files if not path.is_relative_to(inner)]
        outside = [name for name in outside if not _is_hidden(name)]
        if outside:
            warn(f"{archive}: {len(outside):,} file(s) lie outside {folder.name}/, and go to {folder / _REST}")
        for name in outside:
            os.renames(staging / name, inner / _REST / name)
        inner.rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
    return folder


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _check_complete(archive: Path, listed_sizes: list[int], files: list[Path]) -> None:
    """Raises UserError if the archive lists no file, or if `files` lacks a file for any of the listed sizes."""
    missing = Counter(listed_sizes) - Counter(path.lstat().st_size for path in files)
    if missing or not listed_sizes:
        num_listed = len(listed_sizes)
        raise UserError(
            f"{archive}: only {num_listed - missing.total():,} of its {num_listed:,} files could be unpacked. "
            "Is it empty, or do two of them have one name?"
        )


def _has_volumes(archive: Path) -> bool:
    """Returns whether a zip is the last of several volumes (.z01, .z02, …), which Python's zipfile cannot read."""
    with open(archive, "rb") as file:
        file.seek(max(0, archive.stat().st_size - _END_RECORD_REACH))
        _, signature, record = file.read().rpartition(_END_RECORD)
    volume_number = record[:2]  # It counts from 0.
    return bool(signature) and volume_number != b"\0\0"


def _extract_zip(archive: Path, staging: Path) -> list[int]:
    """Extracts the files that `staging` still lacks, and returns the size of each file that the archive lists."""
    try:
        with zipfile.ZipFile(archive) as file:
            for member in tqdm(file.infolist(), unit=" files", disable=None, leave=False):
                target = staging / member.filename
                if not target.is_file() or target.stat().st_size != member.file_size:
                    file.extract(member, staging)
            return [member.file_size for member in file.infolist() if not member.is_dir()]
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
        shutil.rmtree(staging)  # A file that failed its checksum would pass for whole next time.
        raise UserError(f"{archive} is damaged or incomplete ({error}). Delete it, and fetch it again.") from None
    except (OSError, RuntimeError) as error:  # The disk is full, a name is not allowed, or there is a password.
        raise UserError(f"cannot unpack {archive} ({error})") from None


def _extract_volumes(archive: Path, staging: Path) -> list[int]:
    """Extracts an archive of several volumes with 7-Zip, and returns the size of each file that the archive lists."""
    listing = _run_seven_zip(archive, staging, "l", "-slt")
    names_and_sizes = re.findall(r"^Path = (.*)\nFolder = -\nSize = (\d+)", listing, re.MULTILINE)

    # 7-Zip skips the files that exist, so a file that an earlier run left half written has to go first.
    if any(staging.iterdir()):
        size_of = {name.lstrip("/"): int(size) for name, size in names_and_sizes}
        for path in staging.rglob("*"):
            if path.is_file() and path.stat().st_size != size_of.get(path.relative_to(staging).as_posix()):
                path.unlink()
    _run_seven_zip(archive, staging, "x", "-aos", "-y", f"-o{staging}")

    # The files get the user's umask, in place of the modes that the archive's author had.
    folder_mode = staging.stat().st_mode
    file_mode = folder_mode & 0o666
    for path in staging.rglob("*"):
        if not path.is_symlink():
            path.chmod(folder_mode if path.is_dir() else file_mode)
    return [int(size) for _, size in names_and_sizes]


def _run_seven_zip(archive: Path, staging: Path, *arguments: str) -> str:
    """Runs 7-Zip on the archive, and returns what it printed. A fatal error also deletes `staging`."""
    command = [seven_zip(archive), *arguments, "--", str(archive)]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if process.returncode == _SEVEN_ZIP_FATAL_ERROR:
        shutil.rmtree(staging)  # A file that failed its checksum would pass for whole next time.
    if process.returncode:
        error_lines = re.findall(r".*(?:Missing volume|ERROR).*", process.stdout + process.stderr)
        cause = error_lines[0] if error_lines else process.returncode
        raise UserError(f"7-Zip could not unpack {archive} ({cause}). Is every volume there, and whole?")
    return process.stdout


def find_folder(root: Path, name: str, depth: int = 8) -> Path | None:
    """Returns the shallowest folder called `name` within `depth` levels under `root`. Hidden folders do not count."""
    for level in range(depth):
        pattern = "*/" * level + glob.escape(name) + "/"
        matches = [match for match in glob.glob(pattern, root_dir=root) if "__MACOSX" not in match]
        if matches:
            return root / min(matches)
    return None
