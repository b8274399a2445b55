"""Buckets, configs and times as people read them, in commands and on the dashboard alike."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from tuner.spec import registry
from tuner.spec.keys import compact
from tuner.spec.records import Key


def value_text(value: object) -> str:
    return value if isinstance(value, str) else compact(value)


def fields_text(fields: Mapping[str, Any] | None) -> str | None:
    if fields is None:
        return None
    return " ".join(f"{name}={value_text(one)}" for name, one in fields.items())


def exact_label(key: Key) -> str:
    """The exact fields, less those at their default where the operator is known."""
    op = registry.find(key.op)
    defaults = {field.name: field.default for field in op.fields} if op else {}
    return fields_text({name: one for name, one in key.bucket.exact if one != defaults.get(name)}) or ""


def ranges_label(key: Key) -> str:
    return " ".join(
        f"{name}={low}..{high}" if low < high else f"{name}={low}" for name, low, high in key.bucket.ranges
    )


def bucket_label(key: Key) -> str:
    return f"{exact_label(key)} {ranges_label(key)}".strip()


def time_label(time_us: float | None) -> str | None:
    if time_us is None:
        return None
    return f"{time_us:,.1f} µs" if time_us < 1e6 else f"{time_us / 1e6:,.1f} s"


def ratio_label(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}×"


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def date_label(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
