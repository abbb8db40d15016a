"""The tagged text of MGrounding-630k and MIG-Bench: its boxes, its labels, and which image each box is in.

    It's in the third image. <|object_ref_start|>a statue<|object_ref_end|><|box_start|>(316,58),(764,999)<|box_end|>

Nothing is guessed: a box whose image is in doubt has no `image_id`, and a broken turn raises `Unreadable`.
"""

import json
import re

from nanoground.data.targets import Box, clip, has_area, is_far_outside

_ANY_CASE = re.IGNORECASE | re.ASCII
_NUMBER = r"\s*(-?\d{1,6}(?:\.\d+)?)\s*"
_POINT = rf"\s*\({_NUMBER},{_NUMBER}\)\s*"
BOX = re.compile(rf"<\|box_start\|>{_POINT},{_POINT}<\|box_end\|>")
REF = re.compile(r"<\|object_ref_start\|>([^<]*)<\|object_ref_end\|>")
_IMAGE_TAG = re.compile(r"<image>\s*")
_OLD_FORMAT = re.compile(r"\bFormat: ?<\|box_start\|>\(x1, ?y1\), ?\(x2, ?y2\)<\|box_end\|>\.?", _ANY_CASE)

_ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]
_ORDINAL = rf"{'|'.join(_ORDINALS)}|last|\d{{1,3}}-?(?:st|nd|rd|th)"
_MENTION = rf"(?:image|frame)[- _]?(\d{{1,3}})\b|({_ORDINAL})(?= (?:image|frame|(?:and|or) (?:the )?\w+ image))"
MENTION = re.compile(rf"\b(?:{_MENTION})", _ANY_CASE)
_IN_MENTION = re.compile(rf"\bin (?:the )?(?:{_MENTION})", _ANY_CASE)
_HEADING = re.compile(r"\bimage[- _]?(\d{1,3})\s*:\s*$", _ANY_CASE)
_SENTENCE_END = re.compile(r"[.!?;](?:\s|$)|\n")
_REQUEST = re.compile(r"\b(?:find|locate|track|ground|identify|recognize|detect|where)\b", _ANY_CASE)

# Words that point back at an earlier turn. A false alarm only keeps context that was not needed.
_POINTS_BACK = re.compile(
    r"\b(?:it|its|them|they|their|he|him|his|she|her|same|previous(?:ly)?|earlier|above|before|again|also|too|now|"
    r"next|other|another|just|about|there|those|(?:this|that|these) (?:object|one|item|person|image)s?|"
    r"(?:you |we |I |the |afore)mentioned)\b",
    _ANY_CASE,
)

# What makes a ref a landmark, as in "the dog next to <ref>", and so not the object that a question asks for.
_LANDMARK = re.compile(
    r"\b(?:to|near|beside|behind|above|below|under|beneath|over|on|in|inside|at|with|by|from|between|around|than|"
    r"(?:left|right|front|top|side|back|part|edge|out) of|(?!following)\w+ing|(?:that|who|which) \w+) "
    r"(?:(?:the|an?|this) )?$",
    _ANY_CASE,
)


class Unreadable(Exception):
    """The argument is the reason, as summary.json counts it."""


def plain_text(text: str, num_images: int) -> str:
    """The text without its tags, and with its boxes as JSON in 0-1."""
    text = _IMAGE_TAG.sub("", text)
    if "<|box_start|>" in text:
        text = _OLD_FORMAT.sub("", text)  # our own hint takes its place
        pieces, done = [], 0
        for match in BOX.finditer(text):
            item: dict = {"bbox": list(_corners(match))}
            before = _SENTENCE_END.split(_prose(text[done : match.start()]))[-1]
            named = _named(_REQUEST.split(before)[-1], num_images)  # in "in image 3, find <box>" the box is elsewhere
            if num_images > 1 and len(named) == 1:  # otherwise the question's own words are all that says so
                item["image_id"] = named[0]
            pieces += [text[done : match.start()], json.dumps(item)]
            done = match.end()
        text = "".join(pieces).replace("<|object_ref_end|>{", "<|object_ref_end|> {") + text[done:]
    text = REF.sub(lambda match: match[1], text).strip()
    if "<|" in text or "|>" in text:
        raise Unreadable("broken or unknown tag")
    if not text:
        raise Unreadable("empty turn")
    return text


def stands_alone(question: str, subset: str) -> bool:
    """Whether a later turn certainly names its own target. Group_Grounding's labels are whole captions."""
    if not REF.search(question):
        return False
    return not _POINTS_BACK.search(REF.sub(" ", question) if subset == "Group_Grounding" else question)


def is_asked_for(ref: re.Match) -> bool:
    """Whether a ref in a question can be the object that is wanted."""
    before, after = ref.string[max(0, ref.start() - 40) : ref.start()], ref.string[ref.end() :]
    return not _LANDMARK.search(before) and not after.startswith(("'s", "’s"))


def labels_in(text: str) -> list[str]:
    return [label for found in REF.findall(text) if (label := " ".join(found.split()).rstrip("."))]


def answer_boxes(question: str, answer: str, subset: str, num_images: int) -> list[Box]:
    """The boxes of an answer, each with its label and, among several images, its own if the text tells."""
    matches = list(BOX.finditer(answer))
    if answer.count("<|box_") != 2 * len(matches):
        raise Unreadable("broken box")
    if not matches:
        return []
    # gaps[i] is the text before box i, and gaps[i + 1] the text after it.
    edges = [0, *(edge for match in matches for edge in match.span()), len(answer)]
    gaps = [answer[start:end] for start, end in zip(edges[::2], edges[1::2])]
    images = [None] * len(matches) if num_images == 1 else _images(question, gaps, subset, num_images)

    asked = labels_in(question)
    label, boxes = asked[0] if len(asked) == 1 and all(map(is_asked_for, REF.finditer(question))) else "object", []
    for match, gap, image in zip(matches, gaps, images):
        label = (labels_in(gap) or [label])[-1]
        boxes.append(Box(label, _corners(match), image))
    return boxes


def _corners(match: re.Match) -> tuple[float, ...]:
    bbox = [float(value) / 1000 for value in match.groups()]
    if is_far_outside(bbox):
        raise Unreadable("box far outside 0-1000")
    if not has_area(clipped := clip(bbox)):
        raise Unreadable("box that is inverted or has no area")
    return clipped


def _prose(text: str) -> str:
    """Without the labels, where "the second frame" may hang on a wall. One that says "Image-2" is kept."""
    return REF.sub(lambda match: match[1] if "Image-" in match[1] else " ", text) if "<|" in text else text


def _index(match: re.Match, num_images: int) -> int:
    word = (match[1] or match[2]).lower()
    if word == "last":
        return num_images - 1
    index = _ORDINALS.index(word) if word in _ORDINALS else int(word.rstrip("-stndrh")) - 1
    if not 0 <= index < num_images:
        raise Unreadable("names an image that is not there")
    return index


def _named(text: str, num_images: int) -> list[int]:
    """The images that a text names, counted from 0, each once."""
    return list(dict.fromkeys(_index(match, num_images) for match in MENTION.finditer(text)))


def _images(question: str, gaps: list[str], subset: str, num_images: int) -> list[int | None]:
    count = len(gaps) - 1
    if subset == "Region_Locating":  # the source image; "the second region" names a crop
        return [0] * count
    if subset == "Referring_Grounding" and num_images == 2:
        return [1] * count

    gaps = [_prose(gap) for gap in gaps]
    if count == 1 and subset != "Free-Form" and not _HEADING.search(gaps[0]):
        named = _named(" ".join(gaps), num_images)
        asked = [] if subset == "Group_Grounding" and named else _asked(_prose(question), subset, num_images)
        if len(named) == 1 and asked not in ([], named):
            return [None]  # the question names another image than the answer
        if len(named or asked) == 1:
            return [*(named or asked)]

    images: list[int | None] = []
    for before, after in zip(gaps, gaps[1:]):
        if heading := _HEADING.search(before):
            images.append(_index(heading, num_images))
            continue
        sentences = _SENTENCE_END.split(before)
        # What follows the previous box in its own sentence may be about any image, so it counts only as a last resort.
        earlier = sentences[1:] if images and len(sentences) > 1 else sentences
        named = _named(sentences[-1], num_images) or _named(" ".join(earlier), num_images)
        if trailing := _IN_MENTION.match(after.lstrip()):
            named = list({*named, _index(trailing, num_images)})
        if not named and images and len(sentences) == 1 and subset in ("Free-Form", "Group_Grounding"):
            images.append(images[-1])  # "In Image-2, a cat <box> and a dog <box>"
        else:
            images.append(named[0] if len(named) == 1 else None)
    return images


def _asked(question: str, subset: str, num_images: int) -> list[int]:
    """The image in which the question asks to look, if it is plain: "… locate it in the 3th image"."""
    named = _named(question, num_images)
    if subset == "Object_Tracking" or (subset == "Common_Object" and named[:1] == [0] and len(named) > 1):
        named = [index for index in named if index != 0]  # the first image is where the object is shown
    plain = subset == "Object_Tracking" or _IN_MENTION.search(question)
    return named if len(named) == 1 and plain else []
