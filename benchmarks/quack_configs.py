"""Chooses among the configs of quack's autotuner, on the clock that then times it."""

import os
import time
from functools import partial

FINALISTS = 3


def compiled(quack, gated):
    """quack's calls, for each of its configs that serves this product. They compile in its own pool."""
    from quack.cache.async_compile import CompilePending, pool_scope
    from quack.gemm_config import config_supports, get_all_configs

    os.environ.setdefault("QUACK_COMPILE_WORKERS", str(os.cpu_count()))
    waiting = [c for c in get_all_configs() if c.device_capacity == 9 and config_supports(c, varlen_m=True)]
    waiting = [c for c in waiting if not (gated and c.tile_n % 32)]  # Its autotuner drops these too.
    calls = {}
    with pool_scope():
        while waiting:
            config = waiting.pop(0)
            try:
                quack(config)
                calls[config] = partial(quack, config)
            except CompilePending:
                waiting.append(config)
                time.sleep(0.02)
            except (AssertionError, ValueError) as error:
                print(f"quack refuses {config}: {error}")
    return calls


def finalists(quack, clock, gated=False):
    """The fastest of those calls, by config. `quack` is a function of the config."""
    calls = compiled(quack, gated)
    rough = clock.time(calls, rounds=2, warm_s=0)
    return {config: calls[config] for config in sorted(rough, key=lambda one: min(rough[one]))[:FINALISTS]}
