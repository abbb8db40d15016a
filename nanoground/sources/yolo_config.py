"""Reads a YOLO data set's classes and the places of its photos, from its data.yaml or from a plain list of classes."""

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

_YAML_SUFFIXES = (".yaml", ".yml")
_USUAL_YAML_NAMES = ("data.yaml", "data.yml", "dataset.yaml")
_CLASS_LISTS = ("classes.txt", ".names", "_darknet.labels")
_NULLS = ("", "~", "null", "None")  # Our loader reads every value as text, so these are how "no value" arrives.
MAX_ALIASES = 20  # Each alias can multiply the size of what a few lines of YAML spell.


@dataclass
class Config:
    """Where a YOLO data set's photos are, and which files name its classes."""

    root: Path
    # Each place is a folder or a list of photos, after its split. The split is "" where the folders' names say it.
    places: list[tuple[str, Path]]
    class_lists: dict[Path, Path]  # each file that names classes, and the folder that it speaks for
    names: dict[Path, dict[int, str]]  # the classes by number, for each of those files that has been read
    tally: Tally
    keypoint_values: int | None = None  # how many numbers follow a box, if kpt_shape says

    def class_list(self, labels: Path, photos: Path) -> Path:
        """Returns the file that names the classes for the folder `labels`, and reads it into `names`.

        That is the nearest list in or above that folder, or in the folder of its `photos`. Failing those, it is the
        list whose path shares the most folders with `labels`. Two equally near lists that differ raise UserError.
        """

        def nearness(file: Path) -> tuple[bool, int, int]:
            folder = self.class_lists[file]
            covers_the_labels = labels.is_relative_to(folder) or folder in (photos, self.root)
            shared_depth = len(os.path.commonprefix([folder.parts, labels.parts]))
            return covers_the_labels, shared_depth, -len(folder.parts)

        best = max(map(nearness, self.class_lists))
        nearest = [file for file in self.class_lists if nearness(file) == best]
        for file in nearest:
            if file not in self.names:
                names = {line_number - 1: name for line_number, name in read_lines(file)}
                self.names[file] = _checked_names(names, file, self.tally)
        first, *rivals = nearest
        for rival in rivals:
            if self.names[rival] != self.names[first]:
                raise UserError(f"both {first} and {rival} could name the classes in {labels}; give --input one")
        return first


def read_config(source: Path, tally: Tally) -> Config:
    """Reads the Config of the set at `source`: a YAML file, a list of classes, or a folder that holds either."""
    source = Path(os.path.abspath(source))
    file = _find_yaml(source) if source.is_dir() else source
    if file is None:
        config = Config(source, places=[("", source)], class_lists={}, names={}, tally=tally)
    elif file.name.lower().endswith(_CLASS_LISTS):
        root = file.parent
        config = Config(root, places=[("", root)], class_lists={file: root}, names={}, tally=tally)
    else:
        config = _config_from_yaml(file, tally)

    for class_list in files_under(config.root, _CLASS_LISTS):
        # A file that --input names outranks the lists beside it.
        if source.is_dir() or class_list.parent != config.root:
            config.class_lists[class_list] = class_list.parent
    if not config.class_lists:
        raise UserError(f"{source}: found no data.yaml, classes.txt or .names file to name the classes")
    return config


def _config_from_yaml(file: Path, tally: Tally) -> Config:
    data = _read_yaml(file)
    names = _checked_names(_numbered_names(data, file), file, tally)
    root = _find_root(data.get("path") or "", file)
    places = []
    for key in _split_keys(data):
        places += _places_of_split(data, key, file, root, tally)
    for key, entry in data.items():  # CVAT names the keys after its subsets.
        if key.lower() not in SPLIT_NAMES and isinstance(entry, str) and entry.endswith(".txt"):
            tally.skip("yolo", "list of photos that is not called train, val or test", f"{key}: {entry} of {file}")
    if not places:
        raise UserError(f"{file}: it names no train, val or test that exists")
    keypoint_values = _keypoint_values(data.get("kpt_shape"), file)
    return Config(root, places, {file: root}, {file: names}, tally, keypoint_values)


def _split_keys(data: dict) -> list[str]:
    """Returns the keys of a YAML file that name a split, in the order train, val, test."""
    return [key for split in OWN_SPLITS for key in data if SPLIT_NAMES.get(key.lower()) == split]


def _places_of_split(data: dict, key: str, file: Path, root: Path, tally: Tally) -> list[tuple[str, Path]]:
    """Returns (split, place) for each folder or list of photos that a YAML file gives under `key`, such as "train"."""
    split = SPLIT_NAMES[key.lower()]
    entries = data[key] or []
    if not isinstance(entries, list):
        entries = [entries]
    # Exports name a test folder even if they have none, and Roboflow's name a validation folder too.
    may_be_missing = split == "test" or (split == "val" and "roboflow" in data)

    places = []
    for entry in entries:
        if not isinstance(entry, str):
            raise UserError(f"{file}: {key} is a folder, a .txt file or a list of those, not {excerpt(entry)}")
        if entry.strip() in _NULLS:
            continue
        place = _find_place(entry, root, f"{file}, {key}", tally)
        if place:
            places.append((split, place))
        else:
            leave_out = tally.skip if may_be_missing else tally.reject
            leave_out("yolo", "missing split", f"{key}: {entry} of {file} is not found under {root}")
    return places


def _find_yaml(folder: Path) -> Path | None:
    """Returns the shallowest YAML file under `folder` that has a usual name, or else that names classes.

    Not any YAML file will do, because a training run inside the folder leaves YAML files too.
    """
    files = files_under(folder, _YAML_SUFFIXES)
    candidates = [file for file in files if file.name.lower().endswith(_USUAL_YAML_NAMES)]
    if not candidates:
        candidates = [file for file in files if _has_names_key(file)]
    candidates.sort(key=lambda file: len(file.parts))
    if len(candidates) > 1 and len(candidates[0].parts) == len(candidates[1].parts):
        raise UserError(f"{folder}: both {candidates[0]} and {candidates[1]} could name the classes; give --input one")
    return candidates[0] if candidates else None


def _has_names_key(file: Path) -> bool:
    return any(re.match(r"\W*names\W*:", line) for _, line in read_lines(file))


def _read_yaml(file: Path) -> dict:
    """Reads a YAML mapping with every value as text, since a class may be called `no` or `010`."""
    yaml = require("yaml", "--source yolo", "PyYAML")

    def construct_mapping(loader: Any, node: Any) -> dict:
        """Builds a mapping, and refuses a repeated key, of which PyYAML would silently keep the last."""
        mapping = loader.construct_mapping(node)
        keys = [key.value for key, _ in node.value]
        if len(mapping) < len(keys):
            repeated_key = max(keys, key=keys.count)
            raise UserError(f"{file}: the key {excerpt(repeated_key)} stands twice; remove one")
        return mapping

    loader: Any = type("Loader", (yaml.BaseLoader,), {})  # It is a subclass, so that PyYAML's own stays as it is.
    loader.add_constructor(loader.DEFAULT_MAPPING_TAG, construct_mapping)
    try:
        with open_text(file) as stream:
            text = stream.read()
        num_aliases = sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text))
        if num_aliases > MAX_ALIASES:
            raise UserError(f"{file}: over the limit of {MAX_ALIASES} aliases (*name); write their values in place")
        data = yaml.load(text, loader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{file}: not valid YAML ({cause})") from None
    if not isinstance(data, dict):
        raise UserError(f"{file}: expected YAML with train, val and names, found {excerpt(data)}")
    return data


def _numbered_names(data: dict, file: Path) -> dict[int, Any]:
    """Returns a YAML file's classes by their numbers, from `names` as a list or a mapping. It must agree with `nc`."""
    names = data.get("names")
    if isinstance(names, dict) and all(key.strip().isdecimal() for key in names):
        numbered = {int(key): names[key] for key in sorted(names, key=int)}
        if len(numbered) < len(names):
            raise UserError(f"{file}: two keys of names are one number: {excerpt(list(names))}")
    elif isinstance(names, list):
        numbered = dict(enumerate(names))
    else:
        raise UserError(f"{file}: names must list the classes, or map their numbers to them, not {excerpt(names)}")
    stated_count = str(data.get("nc", "")).strip()
    if stated_count not in _NULLS and stated_count != str(len(numbered)):
        raise UserError(f"{file}: nc is {stated_count}, but names has {len(numbered)} classes")
    return numbered


def _checked_names(names: dict[int, Any], file: Path, tally: Tally) -> dict[int, str]:
    """Returns `names` unchanged, after checking that each is text. Gaps and repeats in them are noted in the tally."""
    for number, name in names.items():
        if not isinstance(name, str) or not name.strip():
            raise UserError(f"{file}: the name of class {number} must be text, not {excerpt(name)}")
        check_unicode(name, f"{file}, class {number}: ")
    num_distinct = len(set(names.values()))
    if list(names) != list(range(num_distinct)):
        reason = "classes with gaps in their numbers, or with one name twice, are numbered anew from 0"
        tally.assume("yolo", reason, str(file))
    return names


def _keypoint_values(kpt_shape: Any, file: Path) -> int | None:
    """Returns how many numbers of keypoints follow each box: 0 for `kpt_shape: []`, and None if it is not given."""
    if kpt_shape == []:
        return 0
    if not kpt_shape or kpt_shape in _NULLS:
        return None
    is_pair = isinstance(kpt_shape, list) and len(kpt_shape) == 2
    if not is_pair or not all(str(size).isdecimal() for size in kpt_shape):
        raise UserError(f"{file}: kpt_shape is [keypoints, values for each], not {excerpt(kpt_shape)}")
    num_keypoints, values_per_keypoint = map(int, kpt_shape)
    return num_keypoints * values_per_keypoint


def _absolute(folder: Path, entry: str) -> Path:
    """Returns the absolute path for a YAML entry that starts from `folder`, and may hold backslashes or a ~."""
    path = os.path.expanduser(entry.strip().replace("\\", "/"))
    return Path(os.path.abspath(folder / path))


def _find_root(path_entry: Any, file: Path) -> Path:
    """Returns the data set's folder, given the entry `path` of the YAML `file`.

    It tries `path` itself, then a folder with the same name beside the file, and then takes the file's own folder.
    `path` is often that of another machine, or relative to Ultralytics' own folder of data sets.
    """
    if not isinstance(path_entry, str):
        raise UserError(f"{file}: path is a folder, not {excerpt(path_entry)}")
    stated_root = _absolute(file.parent, path_entry)
    for root in (stated_root, file.parent / stated_root.name):
        if os.path.isdir(root):
            return root
    return file.parent


def _find_place(entry: str, root: Path, where: str, tally: Tally) -> Path | None:
    """Returns the folder or list of photos that a split's entry means, or None if there is none.

    A relative entry starts at `root`. If that path does not exist, its longest ending is taken that exists under
    `root` and still names a split.
    """
    parts = [part for part in entry.strip().replace("\\", "/").split("/") if part not in ("", ".")]
    spellings = [entry]
    if len(parts) > 1 and parts[0] == "..":  # Roboflow writes ../train/images, and means train/images.
        spellings.insert(0, "/".join(parts[1:]))
    for spelling in spellings:
        place = _absolute(root, spelling)
        if os.path.exists(place):
            return place

    # The path is stale. Its end will do, as long as that still says which split it is.
    for start in range(1, len(parts)):
        tail = Path(*parts[start:])
        if os.path.exists(root / tail) and split_named(tail):
            tally.fix("yolo", "split found by the end of its path", f"{where}: {entry} is {root / tail}")
            return Path(os.path.abspath(root / tail))
    return None
