"""The declarations of the grouped GEMM family: one main loop, and six kinds of product."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tuner.kernels.formats import FOR_WEIGHTS, FORMATS, ROW_FORMATS, require_whole_blocks, require_whole_runs
from tuner.kernels.grouped import kinds, signature
from tuner.kernels.grouped.hopper.implementation import Hopper
from tuner.kernels.grouped.portable.implementation import Portable
from tuner.kernels.grouped.triton.implementation import Triton
from tuner.spec.composite import CompositeOperator
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.errors import InputError
from tuner.spec.operator import Case, Launch, Tensors
from tuner.spec.problem import Field, Problem
from tuner.spec.settings import forced_implementation
from tuner.spec.signature import formats_of

_IMPLEMENTATIONS = (Hopper, Triton, Portable)
_EXPERTS = Field("experts", maximum=2**16)
_SIZES = (
    Field("k", maximum=2**24),
    Field("n", maximum=2**24),
    Field("rows", minimum=0, maximum=2**30, bucketed=True),
)
_FP8_OPTIONS = (Field("columnwise", bool, False), Field("amax", bool, False))
_W_DTYPE, _W_LIST = Field("w_dtype", str, "auto", ("auto", *FOR_WEIGHTS)), Field("w_list", bool, False)
_W_REPACKED = Field("w_repacked", bool, False)
_INT4_OPTIONS = (Field("group", default=32, minimum=32, maximum=2**24), Field("w_zero", bool, False))
_MOST_INT8_DEPTH = 2**17 - 1
"""Any deeper, and a sum could leave int32."""
_FP8_TOLERANCE = 2**-7
"""Within a block of K, Hopper sums FP8 products with fewer bits than float32 has."""
_GATE = (
    Field("activation", str, "swiglu", kinds.ACTIVATIONS),
    Field("layout", str, "halves", ("halves", "interleaved", "blocks32")),
)


def _options(w_major: str, *flags: str) -> tuple[Field, ...]:
    return (Field("w_major", str, w_major, ("k", "n")), *(Field(flag, bool, False) for flag in flags))


def _leave_out(problem: dict[str, Any], options: tuple[Field, ...], needed: str) -> None:
    """Drop fields that do not apply, which keeps them out of the key."""
    for option in options:
        if (value := problem.pop(option.name, option.default)) != option.default:
            raise InputError(f"{option.name}={value} needs {needed}: leave it out")


def _normalize_scaled(problem: dict[str, Any]) -> None:
    dtype = problem["dtype"]
    if dtype != "int8":  # Tensor cores need K contiguous. Weights that lie otherwise count as unaligned.
        problem["w_major"] = "k"
    elif problem["k"] > _MOST_INT8_DEPTH:
        raise InputError(f"k is {problem['k']}, but int8 is summed in int32: give at most {_MOST_INT8_DEPTH}")
    if problem["out_dtype"] == "auto":
        problem["out_dtype"] = "bf16"
    if problem["out_dtype"] not in (allowed := kinds.out_dtypes(dtype)):
        raise InputError(f"out_dtype is {problem['out_dtype']}, but for {dtype}: give {' or '.join(allowed)}")
    if problem.get("columnwise") and problem["out_dtype"] != "e4m3":
        raise InputError("the columnwise copy goes with a quantised result: set out_dtype to e4m3")


def _normalize_weights(kind: str, problem: dict[str, Any]) -> None:
    if FORMATS[problem["dtype"]].scale or problem.get("w_dtype") == "auto":
        _leave_out(problem, (_W_DTYPE,), "a 16-bit dtype")
    if FORMATS[kinds.weight_format(problem)].scale or not problem.get("w_list"):
        _leave_out(problem, (_W_LIST,), "16-bit weights")
    if "w_dtype" not in problem or not problem["w_repacked"]:
        _leave_out(problem, (_W_REPACKED,), "w_dtype")
    if problem.get("w_dtype") != "int4":
        _leave_out(problem, _INT4_OPTIONS, "w_dtype=int4")
    if "w_dtype" not in problem:
        return
    along = problem["w_major"]
    if along != {"glu": "k", "dglu": "n"}.get(kind, along):
        raise InputError(f"4-bit weights are packed along their last dimension: leave out w_major={along}")
    if problem.get("group", 32) % 32:
        raise InputError(f"group is {problem['group']}: give a multiple of 32")
    require_whole_blocks(problem["w_dtype"], along, problem[along], problem.get("group"))
    if "w_repacked" in problem:
        require_whole_runs(along, problem[along])


class Product(CompositeOperator):
    def __init__(self, kind: str, options: tuple[Field, ...], typical: Mapping[str, int]) -> None:
        """`typical` is the default workload's shape on a GPU, without its rows."""
        self.kind, self.name, self._typical = kind, kinds.NAMES[kind], typical
        super().__init__(*(implementation(kind) for implementation in _IMPLEMENTATIONS))
        dtypes = kinds.DTYPES[kind]
        self.fields = (*_SIZES, Field("dtype", str, dtypes[0], dtypes), *options)
        results = [one for dtype in dtypes if FORMATS[dtype].scale for one in kinds.out_dtypes(dtype)]
        self._out_dtype = Field("out_dtype", str, "auto", ("auto", *dict.fromkeys(results)))
        if results:
            self.fields += (self._out_dtype,)
        if "e4m3" in dtypes:
            self.fields += _FP8_OPTIONS
        if kind in kinds.WITH_WEIGHTS:
            self.fields += (_W_DTYPE, *_INT4_OPTIONS, _W_REPACKED, _W_LIST)
        self.fields += (Field("aligned", bool, True),)
        if kind != "dense":
            impl = Field("impl", str, "auto", ("auto", *(one.name for one in self.implementations)))
            self.fields = (_EXPERTS, *self.fields, Field("ep", default=1, maximum=2**16), impl)
            self.timed_scenarios, self.checked_scenarios = ("skewed", "even"), ("ragged",)

    def problem(self, shape: Mapping[str, object]) -> Problem:
        if shape.get("activation") == "geglu":
            raise InputError(
                "activation 'geglu' has several readings: use 'gelu_glu' or 'gelu_tanh_glu' for u·gelu(g), "
                "or 'swiglu_clamped' for the clamped form of gpt-oss, which cuDNN calls geglu"
            )
        if self.kind != "dense" and (forced := forced_implementation()):
            shape = {"impl": forced, **shape}
        problem = super().problem(shape)
        # Not in `normalize`, which cannot tell a given "n" from dGLU's 16-bit default.
        if str(shape.get("w_major")).strip() == "n" != problem["w_major"]:
            problem = {**problem, "aligned": False}
        return problem

    def normalize(self, problem: dict[str, Any]) -> None:
        if (
            problem.get("layout", "halves") != "halves"
            and kinds.preacts_per_column(problem["activation"]) < 2
        ):
            raise InputError(
                f"activation {problem['activation']!r} has no gates to lay out: leave out layout"
            )
        if problem.get("impl") == "auto":  # A forced implementation has buckets and winners of its own.
            del problem["impl"]
        if problem.get("gathered") == "none":
            del problem["gathered"]
        if problem.get("layout") == "blocks32" and problem["n"] % 32:
            raise InputError(f"layout 'blocks32' needs n to be a multiple of 32, but n is {problem['n']}")
        if problem["dtype"] != "e4m3":
            _leave_out(problem, _FP8_OPTIONS, "dtype=e4m3")
        if FORMATS[problem["dtype"]].scale:
            _normalize_scaled(problem)
        else:
            _leave_out(problem, (self._out_dtype,), "dtype=e4m3, or another with scales")
        _normalize_weights(self.kind, problem)
        unit = FORMATS[problem["dtype"]].alignment
        if kinds.weight_format(problem) in ROW_FORMATS:
            signature.facts_of(self.kind, problem)  # It refuses sizes that the blocks do not divide.
            unit = max(unit, FORMATS[kinds.weight_format(problem)].alignment)
        if problem["k"] % unit or problem["n"] % unit:
            problem["aligned"] = False

    def bind(self, config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
        launch = super().bind(config, problem, device, compiled)
        # The short layer may leave its sort to the first product. One that cannot sort runs it beforehand.
        if self.kind != "glu" or not problem["gather"] or hasattr(launch, "joins"):
            return launch

        def after_any_sort(args: signature.Arguments) -> None:
            if args.sort is not None:
                args.sort(args)
            launch(args)

        return after_any_sort

    def workload(self, device: Device) -> list[dict[str, int]]:
        if device.is_cpu:
            sizes = {"experts": 8, "k": 256, "n": 128}
            small = {name: sizes[name] for name in self._typical}
            return [{**small, "rows": rows} for rows in (2, 32, 512)]
        top_k = 8 if "experts" in self._typical else 1
        return [{**self._typical, "rows": top_k * tokens} for tokens in (1, 16, 256, 2048, 16384)]

    def case(self, problem: Problem, scenario: str, tensors: Tensors) -> Case:
        from tuner.kernels.grouped.inputs import group_sizes, make_case

        experts, rows = problem.get("experts", 1), kinds.live_rows(problem)
        sizes = group_sizes(experts, rows, scenario, tensors.generator("routing"))
        return make_case(self.kind, problem, sizes, tensors)

    def reference(self, problem: Problem, args: Mapping[str, Any]) -> Mapping[str, Any]:
        from tuner.kernels.grouped.reference import reference

        return reference(self.kind, problem, args)

    def decode(self, output: str, args: Mapping[str, Any]) -> Any:
        from tuner.kernels.grouped.reference import decode

        return decode(output, args)

    def tolerance(self, problem: Problem, output: str) -> float | None:
        if output == "columnwise":
            return 2**-4 + _FP8_TOLERANCE
        if output in ("out", "out_scale") and problem.get("out_dtype") in ROW_FORMATS:
            return _FP8_TOLERANCE
        if output != "dprob":
            declared, facts = signature.facts_of(self.kind, problem)
            rounded = formats_of(declared.by_name[output], facts) == ["bf16"]
            return _FP8_TOLERANCE if problem["dtype"] == "e4m3" and not rounded else None
        # It is float32, but sums products that were rounded to 16 bits. The scale that its error is held
        # against is that of all rows, and when they are few they may all have cancelled to nearly nothing.
        return (2**-9 if problem["dtype"] == "fp16" else 2**-6) * max(1, 8 / kinds.live_rows(problem))

    def baseline(self, problem: Problem, device: Device) -> Launch | None:
        from tuner.kernels.grouped.portable.launch import stock

        if FORMATS[kinds.weight_format(problem)].scale or "w_list" in problem:
            return None
        return stock(self.kind, problem)


# The typical shapes are those of Qwen3-30B-A3B.
GROUPED_GEMM_GLU = Product(
    "glu",
    (*_GATE, *_options("k", "bias", "alpha", "prob", "gather", "preact")),
    {"experts": 128, "k": 2048, "n": 768},
)
GROUPED_GEMM, GROUPED_GEMM_QUANT = (
    Product(kind, _options("k", "bias", "alpha", "prob", "gather"), {"experts": 128, "k": 768, "n": 2048})
    for kind in ("plain", "quant")
)
GROUPED_GEMM_DGLU = Product(
    "dglu",
    (*_GATE, *_options("n", "alpha", "prob", "gather", "dprob", "act")),
    {"experts": 128, "k": 2048, "n": 768},
)
GROUPED_GEMM_WGRAD = Product(
    "wgrad", (Field("gathered", str, "none", ("none", "x", "dy")),), {"experts": 128, "k": 2048, "n": 1536}
)
GEMM = Product("dense", _options("n"), {"k": 4096, "n": 2048})
