"""Autotuning for GPU kernels. Names load on first use, so importing the package costs nothing."""

from importlib import import_module

_HOMES = {
    "Case": "tuner.spec.operator",
    "CuteKernel": "tuner.spec.operator",
    "Field": "tuner.spec.problem",
    "Operator": "tuner.spec.operator",
    "TunerError": "tuner.spec.errors",
    "Work": "tuner.spec.device",
    "grid": "tuner.spec.config",
    "sweep": "tuner.search.sweep",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value
