"""Seeded ways to damage a file."""

import random

from hvd_rl import InputError
from tests.datasets.samples import digest_of


def cut(data, generator):
    return data[: generator.randrange(len(data))]


def corrupt(data, generator):
    damaged = bytearray(data)
    for _ in range(generator.choice([1, 3, 20])):
        damaged[generator.randrange(len(data))] = generator.randrange(256)
    return damaged


def blank(data, generator):
    start = generator.randrange(len(data))
    return data[:start] + bytes(len(data[start : start + 512])) + data[start + 512 :]


def digests_after(damage, folder, rounds):
    """Damages one of the folder's files in each round. Returns the digests of the copies that could be read.

    The others must have been refused in one line that names their place.
    """
    files = [file for file in sorted(folder.rglob("*")) if file.is_file() and file.name != "expected.json"]
    digests = set()
    for seed in range(rounds):
        generator = random.Random(seed)
        (file,) = generator.choices(files, [file.stat().st_size ** 0.5 for file in files])
        original = file.read_bytes()
        replace(file, damage(original, generator))
        try:
            digests.add(digest_of(folder))
        except InputError as error:
            assert str(folder) in str(error) and "\n" not in str(error)
        replace(file, original)
    return digests


def replace(file, data):
    """Writes the data as a new file, since a reader may still have the old one mapped."""
    file.with_name("new").write_bytes(data)
    file.with_name("new").replace(file)
