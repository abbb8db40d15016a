"""Unpacking that goes on where it stopped. A folder gets its name only once it is whole."""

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

_REST = "rest-of-archive"


def seven_zip(archive: str | Path) -> str:
    if program := next(filter(None, map(shutil.which, ("7zz", "7z", "7za"))), None):
        return program
    raise UserError(
        f"{archive} comes in several volumes, which needs 7-Zip: none of 7zz, 7z and 7za is on PATH. "
        "Install it with `apt install 7zip` or `brew install sevenzip`."
    )


def unpack(archive: Path, folder: Path) -> Path:
    """Unpack a zip as `folder`. If it holds a folder of that name, at any depth, that one becomes `folder`."""
    if folder.is_dir():
        return folder
    staging = folder.with_name(f".{folder.name}.unpacking")
    with locked(folder.with_name(f".{folder.name}.lock")):
        if folder.is_dir():
            return folder
        print(f"unpacking {archive} as {folder}", file=sys.stderr)
        staging.mkdir(exist_ok=True)
        sizes = (_unpack_volumes if _has_volumes(archive) else _unpack_zip)(archive, staging)
        files = [path for path in staging.rglob("*") if path.is_symlink() or not path.is_dir()]
        lacking = Counter(sizes) - Counter(path.lstat().st_size for path in files)
        if lacking or not sizes:
            raise UserError(
                f"{archive}: only {len(sizes) - lacking.total():,} of its {len(sizes):,} files could be unpacked. "
                "Is it empty, or do two of them have one name?"
            )
        inner = find_folder(staging, folder.name) or staging
        outside = [path.relative_to(staging) for path in files if not path.is_relative_to(inner)]
        if outside := [name for name in outside if not any(part.startswith((".", "__MACOSX")) for part in name.parts)]:
            warn(f"{archive}: {len(outside):,} file(s) lie outside {folder.name}/, and go to {folder / _REST}")
        for name in outside:
            os.renames(staging / name, inner / _REST / name)
        inner.rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
    return folder


def _has_volumes(archive: Path) -> bool:
    """A zip's closing record holds the number of the volume that it stands in, counted from 0."""
    with open(archive, "rb") as file:
        file.seek(max(0, archive.stat().st_size - 66_000))
        _, found, record = file.read().rpartition(b"PK\x05\x06")
    return bool(found) and record[:2] != b"\0\0"


def _unpack_zip(archive: Path, staging: Path) -> list[int]:
    """Returns the size of each file that the archive lists."""
    try:
        with zipfile.ZipFile(archive) as file:
            for member in tqdm(file.infolist(), unit=" files", disable=None, leave=False):
                target = staging / member.filename
                if not target.is_file() or target.stat().st_size != member.file_size:
                    file.extract(member, staging)
            return [member.file_size for member in file.infolist() if not member.is_dir()]
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
        shutil.rmtree(staging)  # a file that failed its checksum would pass for whole next time
        raise UserError(f"{archive} is damaged or incomplete ({error}). Delete it, and fetch it again.") from None
    except (OSError, RuntimeError) as error:  # a full disk, a name that cannot be, a password
        raise UserError(f"cannot unpack {archive} ({error})") from None


def _unpack_volumes(archive: Path, staging: Path) -> list[int]:
    def run(*arguments: str) -> str:
        command = [seven_zip(archive), *arguments, "--", str(archive)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode == 2:  # a file that failed its checksum would pass for whole next time
            shutil.rmtree(staging)
        if done.returncode:
            cause = re.findall(r".*(?:Missing volume|ERROR).*", done.stdout + done.stderr) or [done.returncode]
            raise UserError(f"7-Zip could not unpack {archive} ({cause[0]}). Is every volume there, and whole?")
        return done.stdout

    listed = re.findall(r"^Path = (.*)\nFolder = -\nSize = (\d+)", run("l", "-slt"), re.MULTILINE)
    # 7-Zip skips the files that exist, so one that an earlier run left half written has to go first.
    if any(staging.iterdir()):
        sizes = {name.lstrip("/"): int(size) for name, size in listed}
        for path in staging.rglob("*"):
            if path.is_file() and path.stat().st_size != sizes.get(path.relative_to(staging).as_posix()):
                path.unlink()
    run("x", "-aos", "-y", f"-o{staging}")
    mode = staging.stat().st_mode  # the user's umask, in place of the modes that the archive's author had
    for path in staging.rglob("*"):
        if not path.is_symlink():
            path.chmod(mode if path.is_dir() else mode & 0o666)
    return [int(size) for _, size in listed]


def find_folder(root: Path, name: str, depth: int = 8) -> Path | None:
    """The shallowest folder called `name` under `root`."""
    for level in range(depth):
        found = glob.glob(f"{'*/' * level}{glob.escape(name)}/", root_dir=root)  # it passes over hidden folders
        if first := min((one for one in found if "__MACOSX" not in one), default=None):
            return root / first
    return None
