"""What runs in place of a choice that does not build or launch on this machine."""

from collections import Counter
from collections.abc import Iterator

from tuner.runtime.kernel_cache import build
from tuner.runtime.notices import warn_once
from tuner.runtime.resolution import heuristic_order
from tuner.runtime.session import Session
from tuner.spec.choice import Choice, FrozenConfig
from tuner.spec.config import Config, config_key
from tuner.spec.device import Device
from tuner.spec.operator import Launch, Operator
from tuner.spec.problem import Problem

# A failure may cost a compile, and an implementation that fails a few times seldom works at all.
_TRIES_OF_ONE_KIND, _MOST_TRIES = 3, 16


def launches(
    active: Session, op: Operator, problem: Problem, device: Device, failed: set[str]
) -> Iterator[tuple[Choice, Launch]]:
    """Each choice that builds, best first. Those that do not are added to `failed`, by their keys."""
    first_failed: Choice | None = None
    first_error: Exception | None = None
    for choice in _choices(active, op, problem, device):
        if (key := config_key(choice.config)) in failed:
            continue
        try:
            launch = build(op, choice.config, problem, device, keep_loaded=True)
        except Exception as error:
            failed.add(key)
            if first_failed is None:
                first_failed, first_error = choice, error
            continue
        if first_failed:
            report(op, first_failed, f"does not build ({first_error!r:.200})", choice)
        yield choice, launch
    if first_error is not None:
        raise first_error


def report(op: Operator, choice: Choice, fault: str, instead: Choice) -> None:
    role = "config" if choice.source == "heuristic" else "winner"
    subject = f"the {role} {config_key(choice.config)} of {op.name}"
    warn_once(subject, f"{subject} {fault}. Using {config_key(instead.config)}.")


def is_launch_failure(error: Exception) -> bool:
    """Whether another config might succeed, as opposed to bad arguments or a lack of memory."""
    # Neither compiler's errors derive from RuntimeError.
    is_from_compiler = type(error).__module__.startswith(("triton.", "cutlass."))
    return (isinstance(error, RuntimeError) or is_from_compiler) and "out of memory" not in str(error).lower()


def _choices(active: Session, op: Operator, problem: Problem, device: Device) -> Iterator[Choice]:
    """The resolved choice, and then the heuristic's order, with a few of each kind ahead of the rest."""
    yield (first := active.choose(op, op.bucket(problem), device))
    tries: Counter[tuple[str, bool]] = Counter()

    def is_held_back(config: Config) -> bool:
        # An operator that is its own implementation may still have compiled configs beside plain ones.
        kind = op.implementation(config).name, op.kernel(config, problem, device) is None
        tries[kind] += 1
        return tries[kind] > _TRIES_OF_ONE_KIND

    ranked = heuristic_order(active.snapshot(device.arch, device.name), op, first.bucket, device)
    for config in sorted(ranked, key=is_held_back)[:_MOST_TRIES]:
        yield Choice(FrozenConfig(config), "heuristic", first.bucket, None, first.revision)
