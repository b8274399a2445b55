"""The layer's plan for few tokens, whose time would otherwise go to the host and to the gaps between kernels.

The launches are those of the forward pass, repeated as a chain. Each product loads its first weights while
the kernel before it ends, and for the fewest tokens the products do the sort. No bit of the result changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tuner.kernels.grouped.signature import FEW_SLOTS, Arguments
from tuner.runtime.chain import Plans, Step, chain, trace
from tuner.spec.implementation import Launch

MOST_TOKENS = 256
"""Beyond this the host keeps ahead of the GPU anyway, and token counts seldom recur."""


def short_calls(forward: Callable[[Plans, Any], Tensor]) -> Launch:
    """The launch for one key of the layer. A token count's first call takes the usual way, which plans it."""
    plans: Plans = {}
    launches: dict[int, Launch] = {}
    usual = partial(forward, plans)

    def launch(call: Any) -> Any:
        if (known := launches.get(tokens := call.x.shape[0])) is not None:
            return known(call)
        out, traced = usual(call), trace(forward, plans, call)
        launches[tokens] = chain(traced._replace(steps=_joined(*traced.steps))) or usual
        return out

    return launch


def _joined(sort: Step, *steps: Step) -> list[Step]:
    """The steps, each told how it may overlap its neighbours. In FP8, a quantiser follows the sort."""
    *quantising, first, second, combine = steps
    of_first: dict[str, Any] = {"early": bool(quantising), "followed": True}
    of_second: dict[str, Any] = {"early": True}
    if is_few := (index := sort.record.index).numel() <= FEW_SLOTS:
        of_first |= {"index": index, "sort": _deferred(sort), "slot_rows": sort.record.rows}
        of_second |= {"index": index}
    joined = ((first, of_first), (second, of_second), (combine, {"early": True}))
    return [
        *(() if is_few else [sort]),
        *quantising,
        *(Step(step.launch, step.record._replace(**fields)) for step, fields in joined),
    ]


def _deferred(sort: Step) -> Launch:
    """The sort as a function of the first product's record, for an implementation that cannot sort."""
    launch, record = sort.launch, partial(sort.record.__class__, experts=sort.record.experts)

    def run(args: Arguments) -> None:
        launch(record(index=args.index, offsets=args.offsets, tokens=args.gather, rows=args.slot_rows))

    return run
