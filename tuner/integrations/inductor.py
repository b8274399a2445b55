"""An opt-in Inductor pass: stock `mm`, `_grouped_mm` and RMS norm run our kernels where those have won.

It runs after autograd has been traced, so it serves backward graphs too. Every replacement is right for all
sizes and strides: the sizes seen while compiling only decide whether it is made, and add no guard.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, map_arg

from tuner.kernels.grouped.calls import shape_of_call
from tuner.kernels.grouped.functions import DENSE
from tuner.kernels.grouped.gradients import PLAIN, WGRAD
from tuner.kernels.rows.functions import RMSNORM_FUNCTION
from tuner.runtime import session, shipped
from tuner.runtime.devices import describe
from tuner.spec import registry
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.dtypes import dtype_name
from tuner.spec.errors import InputError
from tuner.spec.operator import Operator
from tuner.spec.problem import Problem
from tuner.spec.provenance import provenance

aten, _convert = torch.ops.aten, torch.ops.prims.convert_element_type.default
_OPERATORS = ("gemm", "grouped_gemm", "grouped_gemm_wgrad", "rmsnorm")
_PRODUCTS = {"dense": DENSE, "plain": PLAIN, "wgrad": WGRAD}


class _Replacement(NamedTuple):
    op: str
    shape: Mapping[str, object]
    build: Callable[[], Node]


class TunedCalls(CustomGraphPass):
    """For Inductor's option `post_grad_custom_pre_pass`."""

    def __call__(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if node.op != "call_function" or node.target not in _MATCHERS:
                continue
            with suppress(InputError):  # A dtype, size or device that our operator does not take.
                found = _MATCHERS[node.target](node)
                if found and _has_won(found, node.meta["val"].device) and _example(node).is_contiguous():
                    with graph.inserting_before(node):
                        node.replace_all_uses_with(found.build())
                    _erase_unused(node)

    def uuid(self) -> str:
        """Two databases can stand at one revision, so the winners are in the key too."""
        state: list[object] = [get_hash_for_files((__file__,))]
        state += [provenance(one) for name in _OPERATORS for one in registry.get(name).implementations]
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        for device in dict.fromkeys(map(describe, [torch.device("cpu"), *gpus])):
            snapshot = session.current().snapshot(device.arch, device.name)
            state += [snapshot.revision, [one for one in snapshot.failed_trials if one.op in _OPERATORS]]
            for winners in (snapshot, shipped.winners(device.arch)):
                state.append(
                    sorted(repr(one._replace(measured_at=0)) for one in winners if one.op in _OPERATORS)
                )
        return hashlib.sha256(repr(state).encode()).hexdigest()


def enable() -> None:
    """Use the pass in later compiles. PyTorch may keep this setting for the calling thread alone."""
    present = inductor_config.post_grad_custom_pre_pass
    if present and not isinstance(present, TunedCalls):
        raise InputError(
            f"Inductor's post_grad_custom_pre_pass is already {present!r:.80}: "
            "call TunedCalls() from that pass, and add its uuid() to that one's"
        )
    inductor_config.post_grad_custom_pre_pass = TunedCalls()


def _has_won(found: _Replacement, where: torch.device) -> bool:
    """Each release tests the winners that it ships, so those count even if they were timed on older code."""
    op, device = registry.get(found.op), describe(where)
    problem = op.problem(found.shape)
    choice = session.current().choose(op, op.bucket(problem), device)
    is_current = choice.source == "tuned" and (choice.shipped or not choice.stale)
    return is_current and _is_compiled(op, choice.config, problem, device)


def _is_compiled(op: Operator, config: Config, problem: Problem, device: Device) -> bool:
    """Whether the config runs a kernel of ours. Any other is PyTorch's own call, which Inductor can fuse."""
    return bool(op.kernel(config, problem, device) or op.warmup(config, problem, device))


def _example(node: Any) -> Tensor:
    """A tensor without memory, laid out as the node's was in the call that is being compiled."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise InputError("not a dense tensor")

    def hint(size: Any) -> int:
        if (known := size if isinstance(size, int) else size.node.hint) is None:
            raise InputError("a size that depends on data")
        return int(known)

    sizes, strides = [hint(size) for size in value.shape], [hint(step) for step in value.stride()]
    if not all(sizes):
        raise InputError("an empty tensor")
    with unset_fake_temporarily():
        whole = torch.empty(1 << 48, dtype=value.dtype, device="meta")
        return whole.as_strided(sizes, strides, hint(value.storage_offset()))


def _call(graph: Graph, target: Any, *args: Any) -> Node:
    """Add a call to the graph, with the fake result that later passes need."""
    values = map_arg(args, lambda node: node.meta["val"])
    node, mode = graph.call_function(target, args), detect_fake_mode(values)
    assert mode
    with mode:
        node.meta["val"] = target(*values)
    return node


def _erase_unused(node: Node) -> None:
    """Remove a replaced node, and those steps of a norm that only it used."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for source in inputs:
        if source.target in _NORM_STEPS and not source.users and not source._erased:
            _erase_unused(source)


def _product(kind: str, operands: tuple[Any, ...], orders: tuple[Any, ...]) -> _Replacement:
    """`operands` are x, w and any offsets, and `orders` how each must be permuted first, if at all."""
    function, graph = _PRODUCTS[kind], operands[0].graph
    given = list(zip(("x", "w", "offsets"), operands, orders, strict=False))

    def build() -> Node:
        inputs = {
            name: _call(graph, aten.permute.default, node, order) if order else node
            for name, node, order in given
        }
        return _call(graph, function.op, *function.op_arguments(**inputs))

    with unset_fake_temporarily():
        call = function.signature.call(
            **{
                name: _example(node).permute(order) if order else _example(node)
                for name, node, order in given
            }
        )
        shape = shape_of_call(kind, function.signature, call, function.check(call))
    return _Replacement(function.signature.name, shape, build)


def _mm(node: Node) -> _Replacement | None:
    return _product("dense", node.args, orders=(None, None)) if len(node.args) == 2 else None


def _grouped_mm(node: Node) -> _Replacement | None:
    given = dict(zip(("a", "b", "offs", "bias", "out_dtype"), node.args, strict=False), **node.kwargs)
    a, b, offsets = (given.get(name) for name in ("a", "b", "offs"))
    if (
        given.get("bias")
        or not offsets
        or _example(a).dim() != 2
        or _example(a).dtype != _example(node).dtype
    ):
        return None
    if _example(b).dim() == 3:
        return _product("plain", (a, b, offsets), orders=(None, [0, 2, 1], None))
    return _product("wgrad", (b, a, offsets), orders=(None, [1, 0], None))


def _step(node: Any, target: Any, count: int) -> tuple[Any, ...]:
    """The arguments of a node that is this very call, and whose value nothing else needs.

    Any other node gives as many Nones, so that a chain of steps needs one test at its end.
    """
    if isinstance(node, Node) and node.target == target and len(node.args) == count and not node.kwargs:
        return node.args if len(node.users) == 1 else (None,) * count
    return (None,) * count


def _rms_norm(node: Node) -> _Replacement | None:
    """What `rms_norm` decomposes into: x·rsqrt(mean(x²) + eps)·weight in float32, rounded once."""
    narrowed = node.target == _convert
    if len(node.args) != 2 or node.kwargs:
        return None
    scaled, weight = _step(node.args[0], aten.mul.Tensor, 2) if narrowed else node.args
    wide, inverse = _step(scaled, aten.mul.Tensor, 2)
    (shifted,) = _step(inverse, aten.rsqrt.default, 1)
    mean, eps = _step(shifted, aten.add.Scalar, 2)
    squares, dims, keep = _step(mean, aten.mean.dim, 3)
    base, power = _step(squares, aten.pow.Tensor_Scalar, 2)
    if not (isinstance(base, Node) and base is wide and power == 2 and keep and isinstance(eps, float)):
        return None
    if (base.target == _convert) != narrowed or _example(base).dtype != torch.float32:
        return None
    x = base.args[0] if narrowed else base
    rows, weights = _example(x), _example(weight)
    RMSNORM_FUNCTION.check(RMSNORM_FUNCTION.signature.call(x=rows, weight=weights))
    if dims not in ([-1], [rows.dim() - 1]) or rows.dtype != _example(node).dtype:
        return None
    if rows.shape[-1] == 1 or not all(t.is_contiguous() and not t.storage_offset() for t in (rows, weights)):
        return None  # Other layouts have buckets of their own.
    shape = {
        "rows": rows.numel() // len(weights),
        "cols": len(weights),
        "dtype": dtype_name(rows.dtype),
        "weight_dtype": dtype_name(weights.dtype),
    }
    arguments = RMSNORM_FUNCTION.op_arguments(x=x, weight=weight, eps=eps)
    return _Replacement("rmsnorm", shape, lambda: _call(node.graph, RMSNORM_FUNCTION.op, *arguments))


_NORM_STEPS = (
    _convert,
    aten.mul.Tensor,
    aten.rsqrt.default,
    aten.add.Scalar,
    aten.mean.dim,
    aten.pow.Tensor_Scalar,
)
_MATCHERS: dict[Any, Callable[[Node], _Replacement | None]] = {
    aten.mm.default: _mm,
    aten._grouped_mm.default: _grouped_mm,
    aten.mul.Tensor: _rms_norm,
    _convert: _rms_norm,
}
