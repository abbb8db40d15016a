"""Reads the tagged text of MGrounding-630k and MIG-Bench: its boxes, its labels, and which image each box is in.

    It's in the third image. <|object_ref_start|>a statue<|object_ref_end|><|box_start|>(316,58),(764,999)<|box_end|>

A "ref" is the tagged phrase that names an object, and a "mention" names an image, as "the third image" and "Image-3"
do. Nothing is guessed: a box whose image is in doubt has no `image_id`, and a malformed turn raises `Unreadable`.
"""

import json
import re
from itertools import pairwise

from nanoground.data.targets import Box, clip, has_area, is_far_outside

_ANY_CASE = re.IGNORECASE | re.ASCII
_NUMBER = r"\s*(-?\d{1,6}(?:\.\d+)?)\s*"
_POINT = rf"\s*\({_NUMBER},{_NUMBER}\)\s*"
BOX = re.compile(rf"<\|box_start\|>{_POINT},{_POINT}<\|box_end\|>")
REF = re.compile(r"<\|object_ref_start\|>([^<]*)<\|object_ref_end\|>")
_IMAGE_TAG = re.compile(r"<image>\s*")
_FORMAT_SENTENCE = re.compile(r"\bFormat: ?<\|box_start\|>\(x1, ?y1\), ?\(x2, ?y2\)<\|box_end\|>\.?", _ANY_CASE)

_ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"]
_ORDINAL = rf"{'|'.join(_ORDINALS)}|last|\d{{1,3}}-?(?:st|nd|rd|th)"
_MENTION = (
    r"(?:image|frame)[- _]?(\d{1,3})\b"  # Image-3
    rf"|({_ORDINAL})(?= (?:image|frame|(?:and|or) (?:the )?\w+ image))"  # third image, or third and fourth image
)
MENTION = re.compile(rf"\b(?:{_MENTION})", _ANY_CASE)
_IN_MENTION = re.compile(rf"\bin (?:the )?(?:{_MENTION})", _ANY_CASE)  # in the third image
_HEADING = re.compile(r"\bimage[- _]?(\d{1,3})\s*:\s*$", _ANY_CASE)  # "Image-3:" at the end of a text
_SENTENCE_END = re.compile(r"[.!?;](?:\s|$)|\n")
_REQUEST = re.compile(r"\b(?:find|locate|track|ground|identify|recognize|detect|where)\b", _ANY_CASE)

# These words point back at an earlier turn. A false alarm only keeps context that was not needed.
_POINTS_BACK = re.compile(
    r"\b(?:it|its|them|they|their|he|him|his|she|her|same|previous(?:ly)?|earlier|above|before|again|also|too|now|"
    r"next|other|another|just|about|there|those|(?:this|that|these) (?:object|one|item|person|image)s?|"
    r"(?:you |we |I |the |afore)mentioned)\b",
    _ANY_CASE,
)

# After these words a ref is a landmark, as in "the dog next to <ref>", and not the object that a question asks for.
_BEFORE_A_LANDMARK = re.compile(
    r"\b(?:to|near|beside|behind|above|below|under|beneath|over|on|in|inside|at|with|by|from|between|around|than|"
    r"(?:left|right|front|top|side|back|part|edge|out) of|(?!following)\w+ing|(?:that|who|which) \w+) "
    r"(?:(?:the|an?|this) )?$",
    _ANY_CASE,
)


class Unreadable(Exception):
    """A turn that cannot become a row. The message is the reason, under which summary.json counts the turn."""


def plain_text(text: str, num_images: int) -> str:
    """Returns a turn's text without its tags, and with its boxes as JSON in 0-1.

    The sentence "Format: <box>" is removed too. Raises Unreadable for a malformed tag or box, or if no text is left.
    """
    text = _IMAGE_TAG.sub("", text)
    if "<|box_start|>" in text:
        text = _FORMAT_SENTENCE.sub("", text)  # Our own format hint takes its place.
        text = _boxes_as_json(text, num_images)
    text = REF.sub(r"\1", text).strip()
    if "<|" in text or "|>" in text:
        raise Unreadable("broken or unknown tag")
    if not text:
        raise Unreadable("empty turn")
    return text


def _boxes_as_json(text: str, num_images: int) -> str:
    """Replaces each tagged box by a JSON object in 0-1. It gets an "image_id" if the words before it name one image."""
    pieces = []
    position = 0
    for match in BOX.finditer(text):
        box: dict = {"bbox": list(_corners(match))}
        before = text[position : match.start()]
        sentence = _SENTENCE_END.split(_without_refs(before))[-1]
        clause = _REQUEST.split(sentence)[-1]  # In "in image 3, find <box>", the box is not in image 3.
        mentioned = _mentioned_images(clause, num_images)
        if num_images > 1 and len(mentioned) == 1:
            box["image_id"] = mentioned[0]
        pieces += [before, json.dumps(box)]
        position = match.end()
    converted = "".join(pieces).replace("<|object_ref_end|>{", "<|object_ref_end|> {")
    return converted + text[position:]


def stands_alone(question: str, subset: str) -> bool:
    """Returns whether a later question needs no earlier turn: it has a ref, and no word such as "it" or "same"."""
    if not REF.search(question):
        return False
    if subset == "Group_Grounding":  # Its refs are whole captions, whose "it" or "her" points at nothing earlier.
        question = REF.sub(" ", question)
    return not _POINTS_BACK.search(question)


def is_asked_for(ref: re.Match) -> bool:
    """Returns whether a matched ref can be the object that its question asks to find.

    It cannot if it only locates that object, as in "next to <ref>", or owns it, as in "<ref>'s hat".
    """
    before = ref.string[max(0, ref.start() - 40) : ref.start()]
    after = ref.string[ref.end() :]
    return not _BEFORE_A_LANDMARK.search(before) and not after.startswith(("'s", "’s"))


def labels_in(text: str) -> list[str]:
    """Returns each phrase between <|object_ref_start|> and <|object_ref_end|> in a text.

    A phrase gets single spaces, and loses its closing full stop. Empty phrases are left out.
    """
    labels = [" ".join(words.split()).rstrip(".") for words in REF.findall(text)]
    return [label for label in labels if label]


def answer_boxes(question: str, answer: str, subset: str, num_images: int) -> list[Box]:
    """Returns the boxes of an answer, each with its label, and with its image if there are several and the text tells.

    A box takes the last ref before it in the answer, or else the one ref that the question asks for, or else "object".
    """
    matches = list(BOX.finditer(answer))
    if answer.count("<|box_") != 2 * len(matches):
        raise Unreadable("broken box")
    if not matches:
        return []
    # gaps[i] is the text before box i, and gaps[i + 1] is the text after it.
    gap_starts = [0] + [match.end() for match in matches]
    gap_ends = [match.start() for match in matches] + [len(answer)]
    gaps = [answer[start:end] for start, end in zip(gap_starts, gap_ends)]
    image_ids = [None] * len(matches) if num_images == 1 else _image_ids(question, gaps, subset, num_images)

    label = _label_asked_for(question)
    boxes = []
    for match, text_before, image_id in zip(matches, gaps, image_ids):
        if labels := labels_in(text_before):
            label = labels[-1]
        boxes.append(Box(label, _corners(match), image_id))
    return boxes


def _label_asked_for(question: str) -> str:
    """Returns the question's only ref, if that is the wanted object, and otherwise "object"."""
    labels = labels_in(question)
    if len(labels) == 1 and all(map(is_asked_for, REF.finditer(question))):
        return labels[0]
    return "object"


def _corners(box: re.Match) -> tuple[float, ...]:
    """Returns the corners of a match of BOX in 0-1, clipped. Raises Unreadable if they make no box in the image."""
    unclipped = [float(value) / 1000 for value in box.groups()]
    if is_far_outside(unclipped):
        raise Unreadable("box far outside 0-1000")
    bbox = clip(unclipped)
    if not has_area(bbox):
        raise Unreadable("box that is inverted or has no area")
    return bbox


def _without_refs(text: str) -> str:
    """Returns the text with a space in place of each ref. A ref that contains "Image-" keeps its words.

    Inside a ref, "the second frame" may be a picture frame on a wall, and must not be taken for the second image.
    """
    if "<|" not in text:
        return text
    return REF.sub(lambda ref: ref[1] if "Image-" in ref[1] else " ", text)


def _image_id(mention: re.Match, num_images: int) -> int:
    """Returns the image that a matched mention names, counted from 0. Raises Unreadable if there is no such image."""
    word = (mention[1] or mention[2]).lower()
    if word == "last":
        return num_images - 1
    if word in _ORDINALS:
        image_id = _ORDINALS.index(word)
    else:
        digits = word.rstrip("-stndrh")  # The word is a number, perhaps with -st, -nd, -rd or -th.
        image_id = int(digits) - 1
    if not 0 <= image_id < num_images:
        raise Unreadable("names an image that is not there")
    return image_id


def _mentioned_images(text: str, num_images: int) -> list[int]:
    """Returns the images that a text names, counted from 0, in order and each once."""
    return list(dict.fromkeys(_image_id(mention, num_images) for mention in MENTION.finditer(text)))


def _image_ids(question: str, gaps: list[str], subset: str, num_images: int) -> list[int | None]:
    """Returns the image of each box in an answer, counted from 0, or None where it is in doubt.

    `gaps` are the answer's texts before, between and after its boxes. In some subsets the task fixes the image.
    Otherwise the words around a box decide, and for a single box the question too.
    """
    num_boxes = len(gaps) - 1
    if subset == "Region_Locating":  # All boxes are in the source image. "The second region" names a crop of it.
        return [0] * num_boxes
    if subset == "Referring_Grounding" and num_images == 2:  # The first image only shows what to look for.
        return [1] * num_boxes

    gaps = [_without_refs(gap) for gap in gaps]
    if num_boxes == 1 and subset != "Free-Form" and not _HEADING.search(gaps[0]):
        in_answer = _mentioned_images(" ".join(gaps), num_images)
        if subset == "Group_Grounding" and in_answer:
            in_question = None
        else:
            in_question = _image_asked_about(_without_refs(question), subset, num_images)
        if len(in_answer) == 1:
            question_agrees = in_question in (None, in_answer[0])
            return [in_answer[0] if question_agrees else None]
        if not in_answer and in_question is not None:
            return [in_question]
    return _image_ids_by_nearby_words(gaps, subset, num_images)


def _image_ids_by_nearby_words(gaps: list[str], subset: str, num_images: int) -> list[int | None]:
    """Returns, for each box between the texts `gaps`, the one image that the words around it name, or else None."""
    image_ids: list[int | None] = []
    for before, after in pairwise(gaps):
        if heading := _HEADING.search(before):
            image_ids.append(_image_id(heading, num_images))
            continue
        follows_a_box = bool(image_ids)
        sentences = _SENTENCE_END.split(before)
        mentioned = _mentioned_images(sentences[-1], num_images)
        if not mentioned:
            # The rest of the previous box's sentence may be about any image, so it does not count.
            earlier_sentences = sentences[1:] if follows_a_box else sentences
            mentioned = _mentioned_images(" ".join(earlier_sentences), num_images)
        if trailing := _IN_MENTION.match(after.lstrip()):  # as in "<box> in the third image"
            mentioned = list({*mentioned, _image_id(trailing, num_images)})

        continues_a_sentence = follows_a_box and len(sentences) == 1
        if len(mentioned) == 1:
            image_ids.append(mentioned[0])
        elif not mentioned and continues_a_sentence and subset in ("Free-Form", "Group_Grounding"):
            image_ids.append(image_ids[-1])  # as in "In Image-2, a cat <box> and a dog <box>"
        else:
            image_ids.append(None)
    return image_ids


def _image_asked_about(question: str, subset: str, num_images: int) -> int | None:
    """Returns the image in which a question plainly asks to look, as in "locate it in the 3rd image", or else None."""
    mentioned = _mentioned_images(question, num_images)
    is_tracking = subset == "Object_Tracking"
    starts_from_first_image = subset == "Common_Object" and len(mentioned) > 1 and mentioned[0] == 0
    if is_tracking or starts_from_first_image:  # The first image only shows what to look for.
        mentioned = [image_id for image_id in mentioned if image_id != 0]
    if len(mentioned) == 1 and (is_tracking or _IN_MENTION.search(question)):
        return mentioned[0]
    return None
