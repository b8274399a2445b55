"""Results and misses as JSON: the checked form in which they enter from a file or a request."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, StrictStr, ValidationError

from tuner.db import rows
from tuner.spec.choice import MAX_CALLS, Miss
from tuner.spec.errors import InputError
from tuner.spec.export import FORMAT, FORMAT_VERSION
from tuner.spec.gpus import MAX_NAME_CHARS, model_name
from tuner.spec.keys import canonical
from tuner.spec.problem import Bucket
from tuner.spec.records import Final, Key, Outcome
from tuner.spec.settings import MAX_REVISION

DISPROVED = "a stored trial has disproved it, which only `tuner retry` can undo"
"""The one reason to skip a winner that holds even against `force`."""


def _at_most(chars: int) -> AfterValidator:
    def check(data: Any) -> Any:
        if len(canonical(data)) > chars:
            raise ValueError(f"it is longer than {chars} characters")
        return data

    return AfterValidator(check)


def _model(given: str) -> str:
    if not 0 < len(name := model_name(given)) <= MAX_NAME_CHARS:
        raise ValueError("it names no model")
    return name


def _ordered(bounds: tuple[int, int]) -> tuple[int, int]:
    if not 0 <= bounds[0] <= bounds[1]:
        raise ValueError("a range is [lowest, highest]")
    return bounds


def _finite(final: Final) -> Final:
    """Pydantic refuses NaN only in typed fields. Encoding the untyped parts as JSON refuses it there."""
    canonical([final.points, final.space, [one.config for one in final.finalists]])
    return final


Name = Annotated[StrictStr, Field(min_length=1, max_length=MAX_NAME_CHARS, pattern=r"^[^\x00-\x1f\x7f]*$")]
Whole = Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)]
Microseconds = Annotated[float, Field(strict=True, ge=0, le=1e15)]
Range = Annotated[tuple[Whole, Whole], AfterValidator(_ordered)]
ConfigData = Annotated[dict[str, Any], _at_most(4000)]
LiveData = Annotated[dict[str, Any], _at_most(64_000)]
ProblemData = Annotated[dict[str, StrictBool | Whole | StrictStr], _at_most(1000)]


class KeyedRow(NamedTuple):
    """A checked winner or trial: its key, and the rest as its table stores it."""

    key: Key
    row: dict[str, Any]


class ResultRows(NamedTuple):
    """`Results` as they are merged. Nested JSON is text here, which takes far less memory than objects."""

    revision: int
    winners: Sequence[KeyedRow]
    trials: Sequence[KeyedRow]


class Document(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Keyed(Document):
    op: Name
    version: Annotated[int, Field(strict=True, ge=0, lt=2**31)]
    arch: Name
    gpu: Annotated[Name, AfterValidator(_model)]
    bucket: Annotated[dict[str, StrictBool | Whole | StrictStr | Range], _at_most(1000)]

    @property
    def key(self) -> Key:
        bucket = {name: list(one) if isinstance(one, tuple) else one for name, one in self.bucket.items()}
        return Key(self.op, self.version, self.arch, self.gpu, Bucket.from_json(bucket))


class Measured(Keyed):
    config: ConfigData
    source_hash: Name
    toolchain: Name
    measured_at: Annotated[float, Field(strict=True, ge=0, le=2**37, description="Seconds since 1970.")]

    def keyed_row(self) -> KeyedRow:
        values = ((name, value) for name, value in vars(self).items() if name not in _KEY_FIELDS)
        row = {name: _TO_TEXT[name](value) if name in _TO_TEXT else value for name, value in values}
        return KeyedRow(self.key, row)


class WinnerData(Measured):
    time_us: Microseconds
    heuristic_us: Microseconds | None = None
    floor_us: Microseconds | None = None
    final: Annotated[Final, AfterValidator(_finite)]
    live: LiveData | None = None


class TrialData(Measured):
    uid: Name
    problem: ProblemData
    outcome: Outcome
    time_us: Microseconds | None = None
    error: Annotated[StrictStr, AfterValidator(rows.storable)] | None = None


class MissData(Keyed):
    problem: ProblemData
    calls: Annotated[int, Field(strict=True, ge=1, le=MAX_CALLS)]
    time_us: Annotated[Microseconds, Field(description="An estimate for one call.")]

    @property
    def miss(self) -> Miss:
        return Miss(self.key, self.problem, self.calls, self.time_us)


class Results(Document):
    """What `tuner export` writes, or a part of it."""

    format: Literal["cutedsl-tuner"] = FORMAT
    format_version: Literal[1] = FORMAT_VERSION
    revision: Annotated[int, Field(strict=True, ge=0, le=MAX_REVISION // 2)] = 0
    winners: Annotated[list[WinnerData], Field(fail_fast=True)] = []
    trials: Annotated[list[TrialData], Field(fail_fast=True)] = []

    def as_rows(self) -> ResultRows:
        winners, trials = ([one.keyed_row() for one in items] for items in (self.winners, self.trials))
        return ResultRows(self.revision, winners, trials)


class Skipped(Keyed):
    reason: str

    @property
    def can_be_forced(self) -> bool:
        return self.reason != DISPROVED


class Merged(BaseModel):
    """What an import or a push did."""

    revision: int
    promoted: int = 0
    unchanged: int = 0
    """Winners that already stood."""
    withdrawn: int = 0
    """Standing winners that the new trials disproved, and that nothing replaced."""
    new_trials: int = 0
    skipped: list[Skipped] = []


_KEY_FIELDS = frozenset(Keyed.model_fields)
_TO_TEXT: dict[str, Callable[[Any], str | None]] = {
    "config": canonical,
    "problem": canonical,
    "final": rows.final_text,
    "outcome": str,
    "live": lambda live: None if live is None else canonical(live),
}


def checked(name: str, items: Iterable[Any]) -> Iterator[WinnerData | TrialData]:
    """The items of an export's list of this name. The first bad one raises an `InputError`."""
    kind = WinnerData if name == "winners" else TrialData
    for number, item in enumerate(items):
        try:
            yield kind.model_validate(item)
        except ValidationError as error:
            raise InputError(describe(error.errors(), name, number)) from None


def describe(errors: Sequence[Any], *within: object) -> str:
    """Pydantic's first complaint: where and what, never the value."""
    place = ".".join(str(part)[:40] for part in (*within, *errors[0]["loc"]))
    return f"{place}: {errors[0]['msg']}".encode(errors="backslashreplace").decode()
