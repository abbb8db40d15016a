"""Holds the built-in wordings of a question. Training rows vary them; test rows use the first of each list."""

from collections.abc import Sequence

FORMAT_HINTS = (
    "Answer with a JSON array of {shape}, with {scale}. Answer [] if there is none.",
    "Reply in JSON only: a list with one {shape} for each match, or [] for no match. Use {scale}.",
    "Write each match as {shape}, using {scale}, and put them all in one JSON array, which may be empty.",
    "Output format: a JSON list of {shape} entries with {scale}; an empty list when nothing fits.",
    "Give your answer as a JSON array whose items look like {shape}. Use {scale}. No match means [].",
    "Using {scale}, return a JSON list of {shape}. Return [] when nothing matches.",
    "Respond with nothing but a JSON array. Each item is {shape}, with {scale}. It is empty if nothing is found.",
    "I need JSON: an array holding {shape} for every match, with {scale}, or just [] if you find none.",
)

QUESTIONS = (
    "Find {label}.",
    "Locate {label}.",
    "Where is {label}?",
    "Detect {label}.",
    "Draw a box around {label}.",
    "Show me where to find {label}.",
    "Point out {label}.",
    "Mark {label} with a bounding box.",
    "Give the bounding box of {label}.",
    'Which region matches "{label}"?',
    "Look for {label} and box what you find.",
    "Can you spot {label}?",
    "I am looking for {label}. Where should I look?",
    "Box everything that fits this description: {label}",
    "What are the coordinates of {label}?",
    'Ground the phrase "{label}".',
    "Please outline {label}.",
)

EVERY_OBJECT = "every object ("  # the query of `--ask all` begins with this
OWN_WORDS_TASK = "own_words"  # the task of a row whose whole question is a user's text, which also labels its boxes

# For each box format: the key of a box, and how a hint describes its numbers.
_BOX_FORMATS = {
    "bbox": ("bbox", "coordinates from 0 to 1"),
    "bbox_2d": ("bbox_2d", "integer coordinates from 0 to 1000"),
    "pixels": ("bbox_2d", "coordinates in pixels of the image"),
}
# Every pair of the first two arguments of `format_hint`.
HINT_KINDS = [(index, several_images) for index in range(len(FORMAT_HINTS)) for several_images in (True, False)]


def format_hint(index: int, several_images: bool, box_format: str = "bbox") -> str:
    """Returns the sentence that goes before a question and says how to answer. Rows always hold the "bbox" wording."""
    key, scale = _BOX_FORMATS[box_format]
    shape = f'{{"label": name, "{key}": [x1, y1, x2, y2]'
    if several_images:
        shape += ', "image_id": n'
        scale += " and images counted from 0"
    return FORMAT_HINTS[index].format(shape=shape + "}", scale=scale)


def question(index: int, label: str) -> str:
    """Returns the question for `label` in the wording at this index of QUESTIONS."""
    template = QUESTIONS[index]
    if label.endswith((".", "?", "!")):  # a label that is a sentence brings its own full stop
        template = template.replace("{label}.", "{label}")
    return template.format(label=label)


def short_question(label: str) -> str:
    """Returns the one wording that is used without a format hint, for models too small to read more."""
    return f"Find {label}"


def all_objects(classes: Sequence[str]) -> str:
    """Returns the query with which `--ask all` asks for all classes at once: "every object (cat, dog)"."""
    return f"{EVERY_OBJECT}{', '.join(classes)})"


def listed_in(query: str) -> str:
    """Returns "cat, dog" for the query "every object (cat, dog)". Any other query is returned as it is."""
    return query.removeprefix(EVERY_OBJECT).removesuffix(")") if query.startswith(EVERY_OBJECT) else query
