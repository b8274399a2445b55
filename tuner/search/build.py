"""Compiles ahead what a server will run, on a machine that needs no GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

from tuner.measure.compiler import Binary, CompilePool
from tuner.measure.protocol import DEFAULT_TIMEOUT_S
from tuner.runtime import shipped
from tuner.runtime.devices import find_device
from tuner.runtime.kernel_cache import is_whole
from tuner.runtime.preload import covered, given_targets, stored_targets
from tuner.runtime.resolution import resolve
from tuner.runtime.session import Session
from tuner.spec import registry, settings
from tuner.spec.gpus import named

_COMPILE_TIMEOUT_S = 10 * DEFAULT_TIMEOUT_S


@dataclass(frozen=True)
class Built:
    arch: str
    revision: int
    folder: str
    buckets: int
    kernels: int
    compiled: int
    unknown_ops: list[str]
    """Operators that have winners, but that this process cannot import."""
    errors: list[str]


def build_ahead(
    session: Session, op: str | None, shapes: Iterable[str], arch: str | None, gpu: str | None
) -> Built:
    """Compile all that `preload` would load, for one model or for an architecture's models with winners."""
    operator = None if op is None else registry.load(op)
    given, device = given_targets(operator, shapes), find_device(arch, gpu)
    every_model = bool(arch and not gpu)
    snapshot = session.snapshot(device.arch, None if every_model else device.name, strict=True)
    tuned = {entry.gpu for entry in (*snapshot, *shipped.winners(device.arch))} if every_model else ()
    models = [named(device.arch, name) for name in sorted(tuned)]
    targets = covered(given or stored_targets(snapshot, operator))
    binaries = {
        Binary.of(owner, resolve(snapshot, owner, owner.bucket(problem), model).config, problem, model): owner
        for model in models or [device]
        for owner, problem in targets
    }
    missing = {
        binary: owner.name for binary, owner in binaries.items() if binary and not is_whole(binary.path)
    }
    errors = _compile(missing) if missing else []
    unknown = [] if operator else sorted({entry.op for entry in snapshot} - set(registry.names()))
    return Built(
        arch=device.arch,
        revision=snapshot.revision,
        folder=str(settings.cache_dir() / "kernels" / device.arch),
        buckets=len(targets),
        kernels=len(binaries.keys() - {None}) - len(errors),
        compiled=len(missing) - len(errors),
        unknown_ops=unknown,
        errors=errors,
    )


def _compile(binaries: dict[Binary, str]) -> list[str]:
    """The errors of compiling these binaries, each of which comes with its operator's name."""
    with CompilePool(_COMPILE_TIMEOUT_S) as pool:
        for binary in binaries:
            pool.request(binary)
        failures = [(binary, pool.finish(binary)) for binary in binaries]
    return [f"{binaries[binary]}: {failure.error}" for binary, failure in failures if failure]
