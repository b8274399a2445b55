"""A key as text: the form in which it is stored, indexed and shown."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tuner.spec.problem import Bucket, Value
from tuner.spec.records import Key

canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
compact = json.JSONEncoder(separators=(",", ":")).encode
Ranges = tuple[tuple[str, int, int], ...]
"""The name, lowest size and highest size of each bucketed field."""


def exact_text(bucket: Bucket) -> str:
    return canonical(dict(bucket.exact))


def ranges_text(bucket: Bucket) -> str:
    return canonical({name: [low, high] for name, low, high in bucket.ranges})


def bucket_text(exact: str, ranges: str) -> str:
    """The two halves as one JSON object."""
    return f"{{{','.join(filter(None, (exact[1:-1], ranges[1:-1])))}}}"


@lru_cache(maxsize=4096)
def read_ranges(text: str) -> Ranges:
    return Bucket.from_json(json.loads(text)).ranges


@lru_cache(maxsize=16384)
def read_exact(text: str) -> tuple[tuple[str, Value], ...]:
    return Bucket.from_json(json.loads(text)).exact


def read_key(op: str, version: int, arch: str, gpu: str, exact: str, ranges: str) -> Key:
    return Key(op, version, arch, gpu, Bucket(read_exact(exact), read_ranges(ranges)))


def key_to_json(key: Key) -> dict[str, Any]:
    return {**vars(key), "bucket": key.bucket.to_json()}


def key_from_json(data: Mapping[str, Any]) -> Key:
    return Key(data["op"], data["version"], data["arch"], data["gpu"], Bucket.from_json(data["bucket"]))


def distance(one: Ranges, other: Ranges) -> float:
    """How many doublings lie between two buckets' sizes; infinite if they range over different fields."""
    if [name for name, _, _ in one] != [name for name, _, _ in other]:
        return math.inf
    pairs = zip(one, other, strict=True)
    return sum(abs(math.log2(max(ours, 1) / max(theirs, 1))) for (_, _, ours), (_, _, theirs) in pairs)
