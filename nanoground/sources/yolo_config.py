"""A YOLO data set's classes and the places of its photos, from its data.yaml, or from a plain list of classes."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanoground.data.examples import Tally
from nanoground.data.splits import OWN_SPLITS, SPLIT_NAMES, split_named
from nanoground.errors import UserError, require
from nanoground.reading import check_unicode, excerpt, open_text, read_lines
from nanoground.sources.photo_index import files_under

_YAML = (".yaml", ".yml")
_CLASS_LISTS = ("classes.txt", ".names", "_darknet.labels")
_NOTHING = ("", "~", "null", "None")
MAX_ALIASES = 20  # each can multiply the size of what a few lines of YAML spell


@dataclass
class Config:
    root: Path
    places: list[tuple[str, Path]]  # a split, or "" where the folders' names say it; and a folder or a list of photos
    lists: dict[Path, Path]  # each file that names classes, and the folder that it speaks for
    names: dict[Path, dict[int, str]]  # of those that were read
    tally: Tally
    keypoint_values: int | None = None  # how many numbers follow a box, if kpt_shape says

    def class_list(self, labels: Path, photos: Path) -> Path:
        """The nearest to a folder of labels: in or above it, or with its photos; or else on the nearest branch."""

        def nearness(file: Path) -> tuple:
            home = self.lists[file]
            above = labels.is_relative_to(home) or home in (photos, self.root)
            return above, len(os.path.commonprefix([home.parts, labels.parts])), -len(home.parts)

        best = max(map(nearness, self.lists))
        first, *others = nearest = [file for file in self.lists if nearness(file) == best]
        for file in nearest:
            if file not in self.names:
                self.names[file] = _checked({n - 1: name for n, name in read_lines(file)}, file, self.tally)
        if rival := next((file for file in others if self.names[file] != self.names[first]), None):
            raise UserError(f"both {first} and {rival} could name the classes in {labels}; give --input one")
        return first


def read_config(source: Path, tally: Tally) -> Config:
    source = Path(os.path.abspath(source))
    file = _yaml_file(source) if source.is_dir() else source
    if file and not file.name.lower().endswith(_CLASS_LISTS):
        config = _from_yaml(file, tally)
    else:
        root = file.parent if file else source
        config = Config(root, [("", root)], {file: root} if file else {}, {}, tally)
    for other in files_under(config.root, _CLASS_LISTS):
        if source.is_dir() or other.parent != config.root:  # the file that --input names outranks those beside it
            config.lists[other] = other.parent
    if not config.lists:
        raise UserError(f"{source}: found no data.yaml, classes.txt or .names file to name the classes")
    return config


def _from_yaml(file: Path, tally: Tally) -> Config:
    data = _read_yaml(file)
    names = _checked(_names(data, file), file, tally)
    root = _root(data.get("path") or "", file)
    places = []
    for split, key in ((split, key) for split in OWN_SPLITS for key in data if SPLIT_NAMES.get(key.lower()) == split):
        entries = data[key] or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise UserError(f"{file}: {key} is a folder, a .txt file or a list of those, not {excerpt(entry)}")
            if entry.strip() in _NOTHING:
                continue
            if place := _place(entry, root, f"{file}, {key}", tally):
                places.append((split, place))
            else:  # exports name a test folder even if they have none, and Roboflow's a validation folder too
                leave_out = tally.skip if split == "test" or (split == "val" and "roboflow" in data) else tally.reject
                leave_out("yolo", "missing split", f"{key}: {entry} of {file} is not found under {root}")
    for key, entry in data.items():  # CVAT names the keys after its subsets
        if key.lower() not in SPLIT_NAMES and isinstance(entry, str) and entry.endswith(".txt"):
            tally.skip("yolo", "list of photos that is not called train, val or test", f"{key}: {entry} of {file}")
    if not places:
        raise UserError(f"{file}: it names no train, val or test that exists")
    return Config(root, places, {file: root}, {file: names}, tally, _keypoint_values(data.get("kpt_shape"), file))


def _yaml_file(folder: Path) -> Path | None:
    """The nearest to the top that has names: a training run inside the folder has YAML files too."""
    files = files_under(folder, _YAML)
    found = [file for file in files if file.name.lower().endswith(("data.yaml", "data.yml", "dataset.yaml"))]
    found = found or [file for file in files if any(re.match(r"\W*names\W*:", line) for _, line in read_lines(file))]
    found.sort(key=lambda file: len(file.parts))
    if len(found) > 1 and len(found[0].parts) == len(found[1].parts):
        raise UserError(f"{folder}: both {found[0]} and {found[1]} could name the classes; give --input one")
    return found[0] if found else None


def _read_yaml(file: Path) -> dict:
    yaml = require("yaml", "--source yolo", "PyYAML")

    def construct_mapping(loader: Any, node: Any) -> dict:
        """PyYAML would keep the last of a repeated key."""
        mapping, keys = loader.construct_mapping(node), [key.value for key, _ in node.value]
        if len(mapping) < len(keys):
            raise UserError(f"{file}: the key {excerpt(max(keys, key=keys.count))} stands twice; remove one")
        return mapping

    loader: Any = type("Loader", (yaml.BaseLoader,), {})  # all values stay text: a class may be called `no` or `010`
    loader.add_constructor(loader.DEFAULT_MAPPING_TAG, construct_mapping)
    try:
        with open_text(file) as stream:
            text = stream.read()
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)) > MAX_ALIASES:
            raise UserError(f"{file}: over the limit of {MAX_ALIASES} aliases (*name); write their values in place")
        data = yaml.load(text, loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file}: not valid YAML ({' '.join(str(error).split())})") from None
    if not isinstance(data, dict):
        raise UserError(f"{file}: expected YAML with train, val and names, found {excerpt(data)}")
    return data


def _names(data: dict, file: Path) -> dict[int, Any]:
    names = data.get("names")
    if isinstance(names, dict) and all(key.strip().isdecimal() for key in names):
        numbered = {int(key): names[key] for key in sorted(names, key=int)}
        if len(numbered) < len(names):
            raise UserError(f"{file}: two keys of names are one number: {excerpt(list(names))}")
    elif isinstance(names, list):
        numbered = dict(enumerate(names))
    else:
        raise UserError(f"{file}: names must list the classes, or map their numbers to them, not {excerpt(names)}")
    if (count := str(data.get("nc", "")).strip()) not in (*_NOTHING, str(len(numbered))):
        raise UserError(f"{file}: nc is {count}, but names has {len(numbered)} classes")
    return numbered


def _checked(names: dict[int, Any], file: Path, tally: Tally) -> dict[int, str]:
    for number, name in names.items():
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"{file}: the name of class {number} must be text, not {excerpt(name)}")
        check_unicode(name, f"{file}, class {number}: ")
    if list(names) != list(range(len(set(names.values())))):
        reason = "classes with gaps in their numbers, or with one name twice, are numbered anew from 0"
        tally.assume("yolo", reason, str(file))
    return names


def _keypoint_values(shape: Any, file: Path) -> int | None:
    if not shape or shape in _NOTHING:
        return 0 if shape == [] else None
    if not isinstance(shape, list) or len(shape) != 2 or not all(str(one).isdecimal() for one in shape):
        raise UserError(f"{file}: kpt_shape is [keypoints, values for each], not {excerpt(shape)}")
    return int(shape[0]) * int(shape[1])


def _joined(folder: Path, entry: str) -> Path:
    return Path(os.path.abspath(folder / os.path.expanduser(entry.strip().replace("\\", "/"))))


def _root(entry: Any, file: Path) -> Path:
    """`path` is often that of another machine, or relative to Ultralytics' own folder of data sets."""
    if not isinstance(entry, str):
        raise UserError(f"{file}: path is a folder, not {excerpt(entry)}")
    root = _joined(file.parent, entry)
    return next(filter(os.path.isdir, (root, file.parent / root.name, file.parent)))


def _place(entry: str, root: Path, where: str, tally: Tally) -> Path | None:
    parts = [part for part in entry.strip().replace("\\", "/").split("/") if part not in ("", ".")]
    inside = ["/".join(parts[1:])] if parts[:1] == [".."] and len(parts) > 1 else []  # Roboflow writes ../train/images
    if place := next(filter(os.path.exists, (_joined(root, one) for one in (*inside, entry))), None):
        return place
    for start in range(1, len(parts)):  # the end of a stale path, as long as it still says which split it is
        tail = Path(*parts[start:])
        if os.path.exists(root / tail) and split_named(tail):
            tally.fix("yolo", "split found by the end of its path", f"{where}: {entry} is {root / tail}")
            return Path(os.path.abspath(root / tail))
    return None
