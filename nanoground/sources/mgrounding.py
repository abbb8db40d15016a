"""Reads MGrounding-630k (You Li et al., 2025), whose conversations are about several images, as one row a turn."""

import argparse
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, cycle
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
# --limit draws on the subsets in this order. The two that come in several volumes stand last.
SUBSETS = [
    "Referring_Grounding",
    "Region_Locating",
    "Free-Form",
    "Common_Object",
    "Difference",
    "Object_Tracking",
    "Group_Grounding",
]
MAX_LOSS = 0.05  # The user is warned if a subset loses more than this share of its turns.
_ROLES = ("human", "gpt")
_PHOTO_PATH = re.compile(rf"(?:^|/)(?P<subset>{'|'.join(SUBSETS)})/(?P<name>.+)")
_PLAIN_REQUEST = re.compile(r"[^<]*:\s*<\|object_ref_start\|>[^<]*<\|object_ref_end\|>[\s.?]*")  # Find this: <ref>.


class Store:
    """The places of the manifest and of each subset's photos. It fetches and unpacks a subset on its first use."""

    def __init__(self, source: str, images: Path | None, download_dir: Path | None, fetch_photos: bool) -> None:
        """Opens `source`, which is a hub name, a local copy's folder, or the manifest in such a copy."""
        self.fetch_photos = fetch_photos
        self.folders: dict[str, str] = {}  # of each subset's photos
        self.hub: HubRepo | None = None
        downloads = Path(os.path.abspath(download_dir or cache_folder()))
        if is_hub_name(source):
            home = downloads / source.replace("/", "--")
            self.hub = HubRepo(source, home)
            self.manifest = self.hub.fetch(MANIFEST)
            self.unpack_into = home
        else:
            self.manifest = _find_manifest(Path(source))
            home = Path(os.path.abspath(self.manifest)).parent
            self.unpack_into = home
            if download_dir or not os.access(home, os.W_OK):
                short_hash = stable_hash(str(home)) % 16**8  # It keeps two copies with one folder name apart.
                self.unpack_into = downloads / f"{home.name}-{short_hash:08x}"
        # A subset's folder or archive is looked for in these places, in this order.
        self.roots = list(dict.fromkeys([Path(os.path.abspath(images or home)), home, self.unpack_into]))

    def folder(self, subset: str) -> str:
        """Returns the folder of a subset's photos, which are fetched and unpacked first if they are not there."""
        if subset not in self.folders:
            self.folders[subset] = str(self._existing_folder(subset) or self._fetch_and_unpack(subset))
        return self.folders[subset]

    def volumes(self, subset: str) -> list[str]:
        """Returns the names of the hub's archive files that a subset still needs.

        Raises UserError if there are several, and 7-Zip is not installed.
        """
        if not self.hub or not self.fetch_photos or self._existing_folder(subset):
            return []
        files = sorted(file for file in self.hub.files() if re.fullmatch(rf"(.*/)?{subset}\.z(ip|\d+)", file))
        if len(files) > 1:
            seven_zip(files[-1])
        return files

    def _existing_folder(self, subset: str) -> Path | None:
        for root in self.roots:
            folder = root if root.name == subset else find_folder(root, subset, depth=6)
            if folder:
                return folder
        return None

    def _fetch_and_unpack(self, subset: str) -> Path:
        """Downloads a subset's archive if it is on the hub, unpacks it, and returns the subset's folder.

        Without `fetch_photos`, or without an archive, it only returns the path where that folder would be.
        """
        candidates = [self.hub.fetch(file) for file in self.volumes(subset)] if self.hub else []
        candidates += [root / f"{subset}.zip" for root in self.roots]
        archives = [path for path in candidates if path.suffix == ".zip" and path.is_file()]
        if archives and self.fetch_photos:
            return unpack(archives[0], self.unpack_into / subset)
        if archives or self.hub:
            return self.unpack_into / subset
        return self.roots[0] / subset


def _find_manifest(source: Path) -> Path:
    """Returns `source` if it is a file. In a folder, it finds MGrounding-630k.json, or else the only JSON file."""
    if not source.is_dir():
        return source
    manifests = sorted(source.glob(f"{MANIFEST}*")) or sorted(source.glob(f"*/{MANIFEST}"))
    if manifests:
        return manifests[0]
    json_files = list(source.glob("*.json*"))
    if len(json_files) != 1:
        raise UserError(f"{source} holds no {MANIFEST}; give --input the manifest itself")
    return json_files[0]


def read(args: argparse.Namespace, folder: Path, tally: Tally) -> Iterator[Example]:
    """Returns an iterator over the examples of --subsets, one for each turn that is answered with a box.

    With --limit, one subset is used up before the next is touched, so that few archives are needed.
    """
    store = Store(args.input or HUB_NAME, args.images, args.download_dir, fetch_photos=not args.skip_image_check)
    subsets = list(dict.fromkeys(args.subsets))
    if args.limit is None:
        for subset in subsets:
            store.volumes(subset)  # If 7-Zip is missing, this fails now, and not after hours of downloading.
        return _examples(store, subsets, tally, is_first_pass=True)
    passes = [_examples(store, [subset], tally, is_first_pass=subset == subsets[0]) for subset in subsets]
    return chain.from_iterable(passes)


def heavy_losses(kept: Mapping[str, int], tally: Tally) -> Iterator[str]:
    """Yields a warning for each subset that lost over MAX_LOSS of its turns. `kept` counts each subset's rows.

    A turn is lost if it was skipped for any reason but --exclude.
    """
    for subset, reasons in tally.counts["skipped"].items():
        skipped = {reason: entry["count"] for reason, entry in reasons.items()}
        total = sum(skipped.values()) + kept.get(subset, 0)
        skipped.pop(EXCLUDED, None)
        lost = sum(skipped.values())
        if subset in SUBSETS and lost > MAX_LOSS * total:
            commonest_reason = max(skipped, key=lambda reason: skipped[reason])
            yield (
                f"{subset} lost {lost:,} of its {total:,} turns ({lost / total:.1%}, which is over {MAX_LOSS:.0%}). "
                f"The commonest reason: {commonest_reason}"
            )


def _examples(store: Store, subsets: Sequence[str], tally: Tally, is_first_pass: bool) -> Iterator[Example]:
    """Reads the manifest once, and yields the examples of `subsets`.

    Records that belong to no known subset are tallied only if `is_first_pass`, so that each is counted once.
    """
    for number, record in read_records(store.manifest):
        where = f"{store.manifest}, row {number}"
        photos = _photo_paths(record.get("images"))
        if not photos:
            if is_first_pass:
                reason = "conversation whose images are in no known subset"
                tally.skip("unknown", reason, f"{where}: {record.get('images')}")
            continue
        subset = photos[0]["subset"]
        if subset in subsets:
            for example in _conversation(record.get("conversations"), subset, len(photos), number, where, tally):
                example.images = [f"{store.folder(photo['subset'])}/{photo['name']}" for photo in photos]
                yield example


def _photo_paths(images: object) -> list[re.Match]:
    """Splits each path in a record's `images` into "subset" and "name". Returns [] if any is in no known subset."""
    if not isinstance(images, list):
        return []
    matches = []
    for image in images:
        match = _PHOTO_PATH.search(str(image).strip().replace("\\", "/"))
        if not match:
            return []
        matches.append(match)
    return matches


def _conversation(
    messages: object, subset: str, num_images: int, number: int, where: str, tally: Tally
) -> Iterator[Example]:
    """Yields an example, still without images, for each turn of one conversation that is answered with boxes.

    `number` is the conversation's place in the manifest. A question that refers to earlier turns gets those as history.
    A plain "find this: LABEL" in Group_Grounding keeps only its label, and is later asked in our own words.
    """
    try:
        pairs = _questions_and_answers(messages, num_images)
    except Unreadable as reason:
        tally.skip(subset, str(reason), f"{where}: {messages}")
        return
    if isinstance(messages, list) and len(messages) % 2:
        tally.skip(subset, "question with no answer", f"{where}: {messages[-1]['value']}")

    readable: list[Example] = []  # the turns so far that could be read, with or without boxes
    for turn, (question, answer) in enumerate(pairs, 1):
        try:
            boxes = turns.answer_boxes(question, answer, subset, num_images)
            said = boxes or turns.plain_text(answer, num_images)
            asked = turns.plain_text(question, num_images)
            example = Example(f"{subset}/{number}/{turn}", subset, [], said, question=asked, where=where)
            readable.append(example)
            if not boxes:
                raise Unreadable("no box in the answer")
            if turn > 1 and not turns.stands_alone(question, subset):
                if len(readable) < turn:
                    raise Unreadable("depends on a turn that could not be read")
                example.history = [_as_text(previous) for previous in readable[:-1]]
        except Unreadable as reason:
            tally.skip(subset, str(reason), f"{where}, turn {turn}: {question} -> {answer}")
            continue

        if num_images > 1 and any(box.image_id is None for box in boxes):
            assumption = "a box whose image the text does not tell is right in any image, and is kept without image_id"
            tally.assume(subset, assumption, f"{where}, turn {turn}: {question} -> {answer}")
        label = _plainly_requested_label(question) if subset == "Group_Grounding" else ""
        if label and not example.history:  # Such a question can take our own wordings.
            yield Example(example.id, subset, [], boxes, label=label, where=where)
        else:
            yield example


def _questions_and_answers(messages: object, num_images: int) -> list[tuple[str, str]]:
    """Returns a conversation's texts as (question, answer) pairs. Raises Unreadable if its form is not as expected."""
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise Unreadable("conversation that is malformed")
    speakers = [str(message.get("from")).strip().lower() for message in messages]
    if not speakers or any(speaker != role for speaker, role in zip(speakers, cycle(_ROLES))):
        raise Unreadable("conversation in which human and gpt do not take turns")
    texts = [message["value"] for message in messages]
    if texts[0].count("<image>") not in (0, num_images) or any("<image>" in text for text in texts[1:]):
        raise Unreadable("conversation whose <image> tags do not match its images")
    return list(zip(texts[::2], texts[1::2]))


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and isinstance(message.get("value"), str)


def _as_text(example: Example) -> tuple[str, str]:
    """Returns an example's question and answer as two texts, for the history of a later turn."""
    answer = example.answer if isinstance(example.answer, str) else format_target(example.answer)
    return example.question, answer


def _plainly_requested_label(question: str) -> str:
    """Returns LABEL if the question says no more than "find this: LABEL", and "" for any other question."""
    question = question.replace("<image>", "")
    words_before_the_ref = question.partition("<|")[0]
    if _PLAIN_REQUEST.fullmatch(question) and not turns.MENTION.search(words_before_the_ref):
        return "".join(turns.labels_in(question))
    return ""
