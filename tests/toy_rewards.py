import zlib


def checksum(completions, **_):
    return [zlib.crc32(text.encode()) % 100 / 100 for text in completions]


def constant(completions, **_):
    return [0.1] * len(completions)


def flat_without_images(completions, images, **_):
    return [value if own else 0.5 for value, own in zip(checksum(completions), images)]
