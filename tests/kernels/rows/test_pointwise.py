import math
import operator

import pytest
import torch
from torch.nn import functional

from tests.kernels.rows.definitions import agree, normal, offset, sliced, transposed
from tuner import ops
from tuner.kernels.rows.operators import ELEMENTWISE
from tuner.kernels.rows.tracing import trace
from tuner.spec.errors import InputError


def rotated(x, cos, sin, interleaved):
    """As a product of complex numbers."""
    half, result = cos.shape[1], x.double()
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    turned = (
        torch.complex(result[..., first], result[..., second])
        * torch.complex(cos.double(), sin.double())[:, None]
    )
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dim", "half", "dtype", "table"),
    [
        (128, 64, torch.bfloat16, torch.bfloat16),
        (128, 16, torch.float16, torch.float32),
        (24, 8, torch.float32, torch.bfloat16),
        (72, 8, torch.bfloat16, torch.float32),
        (80, 10, torch.bfloat16, torch.bfloat16),
        (111, 55, torch.float16, torch.float16),
        (2, 1, torch.float32, torch.float32),
        (16, 0, torch.bfloat16, torch.bfloat16),
    ],
)
def test_rope_rotates_pairs_and_copies_the_rest(dim, half, dtype, table, interleaved, device):
    x = normal((37, 9, dim), device, dtype)[:, 2:7]
    cos, sin = normal((37, 2 * half), device, table, seed=1).tensor_split(2, -1)
    agree(ops.rope(x, cos, sin, interleaved), rotated(x, cos, sin, interleaved))


@pytest.mark.parametrize("lay", [offset, sliced, transposed])
def test_rope_takes_any_layout(lay, device):
    x, cos, sin = normal((5, 3, 64), device), normal((5, 32), device, seed=1), normal((5, 32), device, seed=2)
    agree(ops.rope(lay(x), cos, sin), rotated(x, cos, sin, False))
    agree(ops.rope(x, cos, lay(sin)), rotated(x, cos, sin, False))
    assert ops.rope(x[:0], cos[:0], sin[:0]).shape == (0, 3, 64)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 64), (5, 32), (5, 32)], "tokens, heads, dim"),
        ([(5, 3, 64), (5, 64), (5, 64)], "at most 64"),
        ([(5, 3, 64), (4, 32), (4, 32)], "tokens=5"),
        ([(5, 3, 64), (5, 32), (5, 16)], "sin has shape"),
    ],
)
def test_rope_names_a_bad_shape(shapes, message):
    with pytest.raises(InputError, match=message):
        ops.rope(*(normal(shape, "cpu") for shape in shapes))


FUNCTIONS = [
    operator.add,
    lambda a, b: functional.silu(a) * b - functional.gelu(b) / 3 + functional.gelu(a, approximate="tanh"),
    lambda a, b: torch.where((a > 0) & ~(b >= 1) | (a == b), a**2, 1.5) + (a < 0) * b + ((a != 1) + (b <= 0)),
    lambda a, b: a.abs().sqrt() + torch.log(b * b + 1) - b.tanh() * torch.sin(a).cos() + 2**a + a**3,
    lambda a, b: torch.clamp(a, max=0.5).relu() + torch.minimum(a, -b).floor() + b.ceil().where(a > b, a),
    lambda a, b: (1 + a.square()).rsqrt() + b.exp().log1p() - (2 + b.sigmoid()).reciprocal() + (+a) ** 4,
    lambda a, b: b,
    # A sum of two booleans is their `or`, and each of these but the square gives a boolean.
    lambda a, b: a * (torch.maximum(a > 0, b > 0) + (a < 1)) + b * (torch.minimum(a > 0, b > 0) | (a < -1)),
    lambda a, b: a * (torch.where(a > 0, b > 0, True) + (a < 1)) + b * ((a > 0).square() + (b > 0)),
]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_elementwise_equals_the_function_on_tensors(fn, device):
    a, b = (normal((33, 111), device, torch.float32, seed) for seed in (0, 1))
    agree(ops.elementwise(fn, a, b), fn(a.double(), b.double()))


@pytest.mark.parametrize(
    "shapes",
    [
        [(7,)],
        [(), ()],
        [(9, 64), (64,)],
        [(9, 111), (111,), (9, 1)],
        [(50, 3), (3,)],
        [(4, 1, 16), (1, 5, 16), (4, 5, 1), (), (4, 5, 16)],
        [(1001,), (1,)],
        [(0, 8), (8,)],
    ],
)
def test_elementwise_takes_any_arity_and_broadcasts(shapes, device):
    def fn(*terms):
        return sum((index + 1) * term for index, term in enumerate(terms))

    tensors = [normal(shape, device, seed=seed) for seed, shape in enumerate(shapes)]
    torch.testing.assert_close(ops.elementwise(fn, *tensors), fn(*(t.float() for t in tensors)).bfloat16())


@pytest.mark.parametrize("lay", [offset, sliced, transposed, lambda t: sliced(t, 3)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_elementwise_takes_any_layout_and_promotes(lay, dtype, device):
    a, b = normal((13, 5, 24), device), normal((13, 5, 24), device, dtype, seed=1)
    torch.testing.assert_close(ops.elementwise(operator.sub, lay(a), lay(b)), a - b, rtol=0, atol=0)


def test_functions_that_differ_never_share_a_kernel(device):
    x, factor = normal((64,), device, torch.float32), 0

    def times(by):
        return lambda a: a * by

    def rebound(a):
        return a * factor

    for factor in (2, 3, 2.0000002):
        assert torch.equal(ops.elementwise(times(factor), x), x * factor)
        assert torch.equal(ops.elementwise(rebound, x), x * factor)
    assert torch.equal(ops.elementwise(lambda a: a + 2, x), x + 2)


def test_nan_passes_through_maximum(device):
    x = torch.tensor([math.nan, -1, 2], device=device)
    torch.testing.assert_close(ops.elementwise(torch.relu, x), x.relu(), equal_nan=True)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda a: a if a > 0 else -a, "branches on a value"),
        (lambda a: math.exp(a), "not those of math"),
        (lambda a: a.sum(), "uses sum"),
        (torch.lgamma, "uses lgamma"),
        (lambda a: a // 2, "uses //"),
        (lambda a: 3 % a, "uses %"),
        (lambda a: a * torch.ones(4), "pass every tensor"),
        (lambda a: torch.add(a, a, alpha=2), "options"),
        (lambda a: a & a, "comparisons only"),
        (lambda a: (a, a), "returns a tuple"),
        (lambda a: sum([a] * 500), "over the limit"),
    ],
)
def test_a_function_that_cannot_be_traced_is_refused(fn, message):
    with pytest.raises(InputError, match=message):
        ops.elementwise(fn, torch.ones(4))


def test_a_number_beyond_float32_is_infinite(where):
    x = torch.tensor([2.0, -2.0], device=where)
    assert ops.elementwise(lambda a: a * -1e300, x).tolist() == [-math.inf, math.inf]


def test_elementwise_names_bad_tensors():
    for tensors, message in [
        ([], "0 tensors"),
        ([torch.ones(3), torch.ones(4)], "do not broadcast"),
        ([torch.ones(3), 2], "tensor 1 is a int"),
        ([torch.arange(3)], "torch.int64"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.elementwise(lambda *terms: sum(terms), *tensors)


def test_a_typed_function_has_the_key_of_a_traced_one():
    shape = {"rows": 1, "cols": 1}
    typed = ELEMENTWISE.problem({**shape, "fn": " mul x0 2 ; add t0  x1"})
    assert typed == ELEMENTWISE.problem({**shape, "fn": trace(lambda a, b: a * 2 + b, 2)})
    for text in ("", "add x0", "__import__ x0", "add x0 t0", "neg x64", "neg os"):
        with pytest.raises(InputError, match="fn"):
            ELEMENTWISE.problem({**shape, "fn": text})


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    column, row = normal((2**19 + 3, 1), "cuda"), normal((4096,), "cuda", seed=1)
    x = ops.elementwise(operator.add, column, row)
    assert torch.equal(x[-40:], column[-40:] + row)
    cos, sin = (normal((len(x), 64), "cuda", seed=seed) for seed in (2, 3))
    x = x.view(-1, 32, 128)
    agree(ops.rope(x, cos, sin)[-9:], rotated(x[-9:], cos[-9:], sin[-9:], False))
