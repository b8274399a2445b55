"""Tunes the Triton MoE kernel of a serving engine, and writes the config files that the engine reads."""

from tuner.integrations.engines.engine import Engine
from tuner.integrations.engines.folder import Folder
from tuner.integrations.engines.layers import read_layers
from tuner.integrations.engines.operator import EngineMoe
from tuner.integrations.engines.sglang import Sglang
from tuner.integrations.engines.sweep import run
from tuner.integrations.engines.vllm import Vllm
from tuner.spec.problem import Field

__all__ = ["Folder", "named", "read_layers", "run"]
_ENGINES = {engine.name: engine for engine in (Vllm(), Sglang())}
VLLM_MOE, SGLANG_MOE = map(EngineMoe, _ENGINES.values())
"""The engines' operators, under names that the `--op` of `tuner retry` can import."""


def named(name: str) -> Engine:
    return _ENGINES[str(Field("--for", str, choices=tuple(_ENGINES)).read(str(name).lower()))]
