"""Records a function's calls for autograd, in the same way eagerly and under `torch.compile`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tuner.runtime.lists import ExpertList
from tuner.spec.implementation import Launch
from tuner.spec.signature import Signature


@dataclass(frozen=True)
class Gradient:
    backward: Callable[[dict[str, Any], dict[str, Any], set[str]], dict[str, Any]]
    """From what was saved, the results' gradients and the inputs that need one, to those inputs' gradients.

    All go by name. Saved are the arguments, and the results but the first. Popping one frees it early.
    The gradient of a list is one tensor, which stacks those of its members.
    """
    saving: str | None = None
    """The option that makes the function return, after its result, what the backward pass needs."""
    refuses_create_graph: bool = False
    """Taking a second derivative is an error. With this, so is preparing one."""


class Recorder:
    def __init__(self, signature: Signature, gradient: Gradient, run: Callable[..., Any], op: Any) -> None:
        """`run` and `op` take the signature's inputs. The op stands for `run` while tracing."""
        self.signature, self.gradient, self.run, self._op = signature, gradient, run, op
        self._inputs, self._saving = signature.inputs, gradient.saving
        torch.library.register_autograd(op, self._differentiate_op, setup_context=self._save_op)

    def plan(self, call: Any) -> Launch:
        """The eager launch for calls with this one's key, which says what is given and needs a gradient."""
        node = _Node(self, call)
        needing = _picker(node.needs)
        return lambda call: self._asked(call, _Recorded.apply(node, call, *needing(call)))

    def trace(self, call: Any) -> Any:
        values = [True if name == self._saving else getattr(call, name) for name in self._inputs]
        return self._asked(call, self._op(*values))

    def _asked(self, call: Any, results: Any) -> Any:
        """Those of the results that the caller asked for."""
        if isinstance(results, Tensor):
            return results
        return tuple(results) if self._saving and getattr(call, self._saving) else results[0]

    def _save_op(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        call = self.signature.call(**dict(zip(self._inputs, inputs, strict=True)))
        _Node(self, call).save(ctx, call, output)

    def _differentiate_op(self, ctx: Any, grads: Any) -> tuple[Any, ...]:
        found = ctx.node.differentiate(ctx, *(grads if isinstance(grads, list) else [grads]))
        by_place = dict(zip(ctx.node.needs, found, strict=True))
        by_place |= {name: list(map(by_place.get, places)) for name, places in ctx.node.lists.items()}
        return tuple(map(by_place.get, self._inputs))


class _Node:
    """What calls with the same tensors given, and the same needing a gradient, leave in autograd's graph."""

    def __init__(self, recorder: Recorder, call: Any) -> None:
        signature, self._gradient = recorder.signature, recorder.gradient
        listed = [array.name for array in signature.arrays if array.listed]
        self.lists: dict[str, list[Any]] = {
            name: [(name, at) for at in range(len(getattr(call, name)))] for name in listed
        }
        tensors: list[Any] = [name for name in signature.inputs if isinstance(getattr(call, name), Tensor)]
        tensors += chain(*self.lists.values())
        self.needs = [place for place in tensors if _at(call, place).requires_grad]
        self._needed = {place if isinstance(place, str) else place[0] for place in self.needs}
        self._name, self._results = signature.name, [one.name for one in signature.arrays if one.is_result]
        self._saved = tensors + self._results[1:]
        self._others = [*set(signature.inputs) - {*tensors, *listed}]
        self._pick_tensors, self._pick_others = _picker(tensors), _picker(self._others)
        self._pick_inputs, self._run, self._plans = _picker(signature.inputs), recorder.run, dict[Any, Any]()
        self._saving = self._gradient.saving and signature.inputs.index(self._gradient.saving)
        """The position of that option among the inputs. It is never 0, as a tensor comes first."""

    def forward(self, call: Any) -> Any:
        values = list(self._pick_inputs(call))
        if self._saving:
            values[self._saving] = True
        return self._run(*values, plans=self._plans)

    def save(self, ctx: Any, call: Any, results: Any) -> None:
        ctx.save_for_backward(*self._pick_tensors(call), *(results[1:] if self._saving else ()))
        ctx.set_materialize_grads(False)
        ctx.node, ctx.others = self, self._pick_others(call)

    def differentiate(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients of `needs`."""
        if not torch.is_grad_enabled():
            return self._backward(ctx, *grads)
        if self._gradient.refuses_create_graph:
            raise NotImplementedError(f"{self._name} has no second derivative: leave out create_graph=True")
        return once_differentiable(self._backward)(ctx, *grads)

    def _backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found: dict[Any, Any] = {}
        if any(grad is not None for grad in grads):
            saved = dict(zip(self._others + self._saved, ctx.others + ctx.saved_tensors, strict=True))
            ctx.maybe_clear_saved_tensors()
            for name, places in self.lists.items():
                saved[name] = ExpertList(map(saved.pop, places))
            with torch._C._DisableAutocast():
                by_result = dict(zip(self._results, grads, strict=True))
                found = self._gradient.backward(saved, by_result, self._needed)
            for name in self._needed.intersection(self.lists):
                found.update(zip(self.lists[name], found[name].unbind(), strict=True))
        return tuple(map(found.get, self.needs))


class _Recorded(torch.autograd.Function):
    """Eagerly this costs far less than the op."""

    @staticmethod
    def forward(ctx: Any, node: _Node, call: Any, *needing: Tensor) -> Any:
        results = node.forward(call)
        node.save(ctx, call, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.node.differentiate(ctx, *grads)


def _at(call: Any, place: Any) -> Any:
    """A place is an argument's name, or the name of a list and an index into it."""
    return getattr(call, place) if isinstance(place, str) else getattr(call, place[0])[place[1]]


def _picker(places: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """A function from a call to the tuple of what it has in these places."""
    if len(places) > 1 and all(isinstance(place, str) for place in places):
        return attrgetter(*places)
    return lambda call: tuple([_at(call, place) for place in places])
