"""Turns shapes and workload files into the problems that a sweep or a benchmark is asked for."""

import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tuner.search.workload_file import SUFFIXES, Row, read_rows
from tuner.spec import registry
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem, parse_shape

Shape = str | Mapping[str, object]
Operators = str | Operator | Iterable[str | Operator] | None
Target = tuple[Operator, Problem]
"""An operator, and a problem to tune or time it at."""


def load_operator(op: str | Operator) -> Operator:
    """The operator, once it is certain that a worker can import it."""
    op = registry.load(op)
    try:
        if type(op).__module__ == "__main__":
            raise pickle.PicklingError("it is declared in the main script")
        pickle.dumps(op)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"the operator {op.name} cannot be sent to a worker ({error}): declare its class at the top "
            "level of an importable module, and keep only plain data in its instance"
        ) from None
    return op


def load_operators(given: Operators) -> list[Operator]:
    """The distinct operators among those given, which may be none, one or several."""
    listed = [given] if isinstance(given, str | Operator) else given or ()
    return list({op.name: op for op in map(load_operator, listed)}.values())


def named_operator(name: str) -> Operator:
    """A registered or installed operator. Text from a file or a database never names a module."""
    return load_operator(registry.get(name) if ":" in name else name)


def load_known(names: Iterable[str]) -> None:
    """Load those of these operators that are installed, as only then can their winners be found stale."""
    for name in names:
        with suppress(InputError):
            named_operator(name)


def asked_targets(
    ops: Sequence[Operator], shapes: Shape | Iterable[Shape], workload: str | os.PathLike[str] | None
) -> list[Target]:
    """Every shape is for every one of the operators."""
    targets = read_workload(Path(workload), *ops) if workload is not None else []
    for shape in [shapes] if isinstance(shapes, str | Mapping) else shapes:
        if not ops:
            raise InputError("a shape needs its operator: add --op")
        targets += [(op, op.problem(parse_shape(shape) if isinstance(shape, str) else shape)) for op in ops]
    return targets


def default_targets(op: Operator, device: Device) -> list[Target]:
    targets = [(op, op.problem(shape)) for shape in op.workload(device)]
    if not targets:
        raise InputError(f"{op.name} has no default workload: give --shape or --workload")
    return targets


def timeable(op: Operator, problem: Problem) -> Problem:
    """The problem with any size of zero raised to 1, as an empty call leaves nothing to time."""
    return {**problem, **{name: max(problem[name], low) for name, low, _ in op.bucket(problem).ranges}}


def read_workload(path: Path, *ops: Operator | None) -> list[Target]:
    """The problems of a YAML, JSON or CSV file. Those that name no operator are for each of `ops`."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path} is of no known kind: a workload file ends in {', '.join(SUFFIXES)}")
    given = {op.name: op for op in ops if op}
    try:
        targets = [_target(row, op) for row in read_rows(path) for op in _operators(row, given)]
        if not targets:
            raise InputError("it lists no problem")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return targets


def _operators(row: Row, given: dict[str, Operator]) -> list[Operator]:
    """The operator that the row names, or else all those given."""
    named = next((cell.value for cell in row.cells if cell.name.lower() == "op" and cell.value), None)
    try:
        ops = [given.get(named) or named_operator(named)] if named else list(given.values())
        if not ops:
            raise InputError("no operator is named: add an op field, or --op")
        if given and ops[0].name not in given:
            raise InputError(
                f"the problem is for {named}, not {' or '.join(given)}: leave out --op to run all"
            )
    except InputError as error:
        raise InputError(f"line {row.line}: {error}") from None
    return ops


def _target(row: Row, op: Operator) -> Target:
    line = row.line
    try:
        fields, shape = {field.name.lower(): field for field in op.fields}, {}
        for name, value, line in row.cells:  # noqa: B007 - the handler names the line
            if name.lower() == "op" or not (name or value):
                continue
            if not (field := fields.get(name.lower())):
                op.problem({name: value})  # This raises the operator's own error for an unknown field.
            elif field.name in shape:
                raise InputError(f"{field.name} is given twice: keep one")
            elif value:
                # A data frame writes a column of whole numbers this way once it has a gap.
                shape[field.name] = field.read(value.removesuffix(".0") if field.kind is int else value)
        line = row.line
        return op, op.problem(shape)
    except InputError as error:
        raise InputError(f"line {line}: {error}") from None
