"""A manifest in the form of MGrounding-630k, with the boxes that each turn must give. Also times the converter:

python tests/generated_mgrounding.py 630000 manifest.json
"""

import json
import random
import sys

ORDINALS = ["first", "second", "third", "fourth", "fifth"]
# About the real subsets' sizes, in ten thousands of conversations.
WEIGHTS = {
    "Group_Grounding": 16,
    "Object_Tracking": 13,
    "Free-Form": 13,
    "Common_Object": 7,
    "Difference": 7,
    "Referring_Grounding": 7,
    "Region_Locating": 7,
}


def ref(label):
    return f"<|object_ref_start|>{label}<|object_ref_end|>"


def box(x1, y1, x2, y2):
    return f"<|box_start|>({x1},{y1}),({x2},{y2})<|box_end|>"


def record(subset, images, *texts):
    """A conversation about `images`, which is a count or a list of file names."""
    names = [f"{i}.png" for i in range(images)] if isinstance(images, int) else images
    texts = ["<image>\n" * len(names) + texts[0], *texts[1:]]
    return {
        "id": "not unique",
        "images": [f"./MGrounding-630k/{subset}/photos/{name}" for name in names],
        "conversations": [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)],
    }


def conversation(rng, number):
    """A record, and for each of its turns the (image_id, bbox) of every box."""
    subset = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]
    count = 2 if subset in ("Difference", "Referring_Grounding") else rng.randint(3, 5)
    texts, expected = [], []

    def new_box(image):
        x, y = rng.randrange(900), rng.randrange(900)
        corners = (x, y, rng.randint(x + 1, 1000), rng.randint(y + 1, 1000))
        expected[-1].append((image, [value / 1000 for value in corners]))
        return box(*corners)

    for turn in range(rng.randint(1, 3) if subset in ("Group_Grounding", "Free-Form", "Region_Locating") else 1):
        expected.append([])
        image, label = rng.randrange(count), ref(f"a thing with number {rng.randrange(10**6)} on it")
        if subset == "Group_Grounding":
            texts += [f"Box the region that this sentence refers to: {label}."]
            texts += [f"It's in the {ORDINALS[image]} image. {new_box(image)}"]
        elif subset == "Object_Tracking":
            texts += [f"Track the object in the first image ({box(10, 20, 300, 400)}) through the other frames."]
            texts += [" ".join(f"Image-{i + 1}:{new_box(i)}" for i in range(rng.randint(0, 1), count))]
        elif subset == "Free-Form":
            texts += ["Which object could be used together with the one in Image-1?"]
            texts += [f"In Image-{image + 1}, {label}{new_box(image)} would go well with the one in Image-1."]
        elif subset == "Region_Locating":
            texts += [f"Locate the {turn + 1}th region picture in the source image.", new_box(0)]
        elif subset == "Referring_Grounding":
            texts += ["Where does the object in Image-1 appear in Image-2?", new_box(1)]
        else:
            texts += [f"Compare these images, and locate what you find in the {image + 1}th image.", new_box(image)]
    # One photo in twenty is an earlier conversation's.
    names = [f"photo_{rng.randrange(number + 1) if rng.random() < 0.05 else number:09d}_{i}.jpg" for i in range(count)]
    return record(subset, names, *texts), expected


if __name__ == "__main__":
    rng = random.Random(0)
    with open(sys.argv[2], "w") as file:
        for number in range(int(sys.argv[1])):
            file.write((",\n" if number else "[\n") + json.dumps(conversation(rng, number)[0], indent=1))
        file.write("\n]\n")
