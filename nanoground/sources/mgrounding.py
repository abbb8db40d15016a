"""MGrounding-630k (You Li et al., 2025): conversations about several images. Each turn with a box becomes a row."""

import argparse
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nanoground.data.examples import Example, Tally
from nanoground.data.fingerprints import stable_hash
from nanoground.data.splits import EXCLUDED
from nanoground.data.targets import format_target
from nanoground.errors import UserError
from nanoground.reading import read_records
from nanoground.sources import turns
from nanoground.sources.archives import find_folder, seven_zip, unpack
from nanoground.sources.download import HubRepo, is_hub_name
from nanoground.sources.turns import Unreadable
from nanoground.writing import cache_folder

HUB_NAME = "Michael4933/MGrounding-630k"
MANIFEST = "MGrounding-630k.json"
# --limit draws on them in this order: the two that come in several volumes stand last.
SUBSETS = [
    "Referring_Grounding",
    "Region_Locating",
    "Free-Form",
    "Common_Object",
    "Difference",
    "Object_Tracking",
    "Group_Grounding",
]
MAX_LOSS = 0.05  # of a subset's turns, before a warning
_ROLES = ("human", "gpt")
_PHOTO = re.compile(rf"(?:^|/)({'|'.join(SUBSETS)})/(.+)")
_PLAIN_REQUEST = re.compile(r"[^<]*:\s*<\|object_ref_start\|>[^<]*<\|object_ref_end\|>[\s.?]*")


class Store:
    """Where the manifest and each subset's photos are. Photos are fetched and unpacked when first asked for."""

    def __init__(self, source: str, images: Path | None, download_dir: Path | None, fetch_photos: bool) -> None:
        self.fetch_photos, self.hub = fetch_photos, None
        self.folders: dict[str, str] = {}
        if is_hub_name(source):
            self.home = Path(os.path.abspath(download_dir or cache_folder())) / source.replace("/", "--")
            self.hub = HubRepo(source, self.home)
            self.manifest, self.unpacked = self.hub.fetch(MANIFEST), self.home
        else:
            self.manifest = _find_manifest(Path(source))
            self.home = self.unpacked = Path(os.path.abspath(self.manifest)).parent
            if download_dir or not os.access(self.home, os.W_OK):
                name = f"{self.home.name}-{stable_hash(str(self.home)) % 16**8:08x}"
                self.unpacked = Path(os.path.abspath(download_dir or cache_folder())) / name
        self.roots = list(dict.fromkeys([Path(os.path.abspath(images or self.home)), self.home, self.unpacked]))

    def folder(self, subset: str) -> str:
        if subset not in self.folders:
            self.folders[subset] = str(self._existing(subset) or self._provide(subset))
        return self.folders[subset]

    def volumes(self, subset: str) -> list[str]:
        """The hub's files that a subset still needs. Without 7-Zip, this fails before they are fetched."""
        if not self.hub or not self.fetch_photos or self._existing(subset):
            return []
        files = sorted(file for file in self.hub.files() if re.fullmatch(rf"(.*/)?{subset}\.z(ip|\d+)", file))
        if len(files) > 1:
            seven_zip(files[-1])
        return files

    def _existing(self, subset: str) -> Path | None:
        found = (root if root.name == subset else find_folder(root, subset, depth=6) for root in self.roots)
        return next(filter(None, found), None)

    def _provide(self, subset: str) -> Path:
        archives = [self.hub.fetch(file) for file in self.volumes(subset)] if self.hub else []
        archives += [root / f"{subset}.zip" for root in self.roots]
        archive = next((path for path in archives if path.suffix == ".zip" and path.is_file()), None)
        if archive and self.fetch_photos:
            return unpack(archive, self.unpacked / subset)
        return (self.unpacked if archive or self.hub else self.roots[0]) / subset


def _find_manifest(source: Path) -> Path:
    if not source.is_dir():
        return source
    files = sorted(source.glob(f"{MANIFEST}*")) or sorted(source.glob(f"*/{MANIFEST}")) or list(source.glob("*.json*"))
    if not files or (len(files) > 1 and not files[0].name.startswith(MANIFEST)):
        raise UserError(f"{source} holds no {MANIFEST}; give --input the manifest itself")
    return files[0]


def read(args: argparse.Namespace, folder: Path, tally: Tally) -> Iterator[Example]:
    """With a limit, one subset is used up before the next is touched, so that few archives are needed."""
    store = Store(args.input or HUB_NAME, args.images, args.download_dir, fetch_photos=not args.skip_image_check)
    subsets = list(dict.fromkeys(args.subsets))
    if args.limit is None:
        for subset in subsets:
            store.volumes(subset)
    passes = [subsets] if args.limit is None else [[subset] for subset in subsets]
    return (e for i, wanted in enumerate(passes) for e in _examples(store, wanted, tally, first_pass=i == 0))


def heavy_losses(kept: Mapping[str, int], tally: Tally) -> Iterator[str]:
    """A note for each subset that lost much, given its number of rows. What `--exclude` took is no loss."""
    for subset, reasons in tally.counts["skipped"].items():
        counts = {reason: entry["count"] for reason, entry in reasons.items()}
        total = sum(counts.values()) + kept.get(subset, 0)
        counts.pop(EXCLUDED, None)
        if subset in SUBSETS and (lost := sum(counts.values())) > MAX_LOSS * total:
            yield (
                f"{subset} lost {lost:,} of its {total:,} turns ({lost / total:.1%}, which is over {MAX_LOSS:.0%}). "
                f"The commonest reason: {max(counts, key=counts.__getitem__)}"
            )


def _examples(store: Store, subsets: Sequence[str], tally: Tally, first_pass: bool) -> Iterator[Example]:
    for number, record in read_records(store.manifest):
        where = f"{store.manifest}, row {number}"
        images = record.get("images")
        names = [str(name).strip().replace("\\", "/") for name in images] if isinstance(images, list) else []
        photos = [match for name in names if (match := _PHOTO.search(name))]
        if not photos or len(photos) < len(names):
            if first_pass:
                tally.skip("unknown", "conversation whose images are in no known subset", f"{where}: {images}")
        elif (subset := photos[0][1]) in subsets:
            for example in _conversation(record.get("conversations"), subset, len(photos), number, where, tally):
                example.images = [f"{store.folder(photo[1])}/{photo[2]}" for photo in photos]
                yield example


def _conversation(
    messages: object, subset: str, num_images: int, number: int, where: str, tally: Tally
) -> Iterator[Example]:
    try:
        pairs = _pairs(messages, num_images)
    except Unreadable as reason:
        tally.skip(subset, str(reason), f"{where}: {messages}")
        return
    if isinstance(messages, list) and len(messages) % 2:
        tally.skip(subset, "question with no answer", f"{where}: {messages[-1]['value']}")

    earlier: list[Example | None] = []  # None for a turn that could not be read
    for turn, (question, answer) in enumerate(pairs, 1):
        example = None
        try:
            boxes = turns.answer_boxes(question, answer, subset, num_images)
            said = boxes or turns.plain_text(answer, num_images)
            example = Example(f"{subset}/{number}/{turn}", subset, [], said, where=where)
            example.question = turns.plain_text(question, num_images)
            if not boxes:
                raise Unreadable("no box in the answer")
            if earlier and not turns.stands_alone(question, subset):
                if None in earlier:
                    raise Unreadable("depends on a turn that could not be read")
                example.history = [_as_text(previous) for previous in earlier if previous]
        except Unreadable as reason:
            tally.skip(subset, str(reason), f"{where}, turn {turn}: {question} -> {answer}")
            earlier.append(example if example and example.question else None)
            continue
        earlier.append(example)
        if num_images > 1 and any(box.image_id is None for box in boxes):
            assumption = "a box whose image the text does not tell is right in any image, and is kept without image_id"
            tally.assume(subset, assumption, f"{where}, turn {turn}: {question} -> {answer}")
        if subset == "Group_Grounding" and not example.history and (label := _plain_request(question)):
            yield Example(example.id, subset, [], boxes, label=label, where=where)
        else:
            yield example


def _pairs(messages: object, num_images: int) -> list[tuple[str, str]]:
    if not isinstance(messages, list) or any(type(m) is not dict or type(m.get("value")) is not str for m in messages):
        raise Unreadable("conversation that is malformed")
    if not messages or any(str(m.get("from")).strip().lower() != _ROLES[i % 2] for i, m in enumerate(messages)):
        raise Unreadable("conversation in which human and gpt do not take turns")
    texts = [message["value"] for message in messages]
    if texts[0].count("<image>") not in (0, num_images) or any("<image>" in text for text in texts[1:]):
        raise Unreadable("conversation whose <image> tags do not match its images")
    return list(zip(texts[::2], texts[1::2]))


def _as_text(example: Example) -> tuple[str, str]:
    return example.question, example.answer if isinstance(example.answer, str) else format_target(example.answer)


def _plain_request(question: str) -> str:
    """The label, if the question says no more than "find this: LABEL" and so can take our own wordings."""
    question = question.replace("<image>", "")
    if _PLAIN_REQUEST.fullmatch(question) and not turns.MENTION.search(question.partition("<|")[0]):
        return "".join(turns.labels_in(question))
    return ""
