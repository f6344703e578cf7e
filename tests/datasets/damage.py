"""Seeded ways to damage a file."""

import random

from hvd_rl import InputError
from tests.datasets.samples import digest_of


def cut(data, chance):
    return data[: chance.randrange(len(data))]


def corrupt(data, chance):
    damaged = bytearray(data)
    for _ in range(chance.choice([1, 3, 20])):
        damaged[chance.randrange(len(data))] = chance.randrange(256)
    return damaged


def blank(data, chance):
    start = chance.randrange(len(data))
    return data[:start] + bytes(len(data[start : start + 512])) + data[start + 512 :]


def digests_after(damage, folder, rounds):
    """The digests of the damaged copies that could be read. The others must have named their place."""
    files = [file for file in sorted(folder.rglob("*")) if file.is_file() and file.name != "expected.json"]
    digests = set()
    for seed in range(rounds):
        chance = random.Random(seed)
        (file,) = chance.choices(files, [file.stat().st_size ** 0.5 for file in files])
        original = file.read_bytes()
        replace(file, damage(original, chance))
        try:
            digests.add(digest_of(folder))
        except InputError as error:
            assert str(folder) in str(error) and "\n" not in str(error)
        replace(file, original)
    return digests


def replace(file, data):
    """As a new file, since a reader may still have the old one mapped."""
    file.with_name("new").write_bytes(data)
    file.with_name("new").replace(file)
