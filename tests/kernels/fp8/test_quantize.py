import pytest
import torch

from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.ops import quantize_fp8
from tuner.runtime.devices import describe
from tuner.runtime.kernel_cache import build, compile_kernel
from tuner.spec import registry
from tuner.spec.errors import InputError
from tuner.spec.gpus import named

OP = registry.get("quantize_fp8")


@pytest.mark.parametrize(
    "shape", [(1, 8, "bf16"), (37, 2880, "fp16"), (301, 136, "fp32"), (5, 111, "bf16"), (3, 1, "bf16")]
)
def test_every_config_matches_the_reference(shape, where):
    problem, device = (
        OP.problem(dict(zip(("rows", "cols", "dtype"), shape, strict=True))),
        describe(torch.device(where)),
    )
    for scenario in ("default", "extreme"):
        case = OP.case(problem, scenario, SeededTensors(where))
        verifier = Verifier(OP, problem, case)
        for config in OP.configs(OP.bucket(problem), device):
            verifier.check(case.call(build(OP, config, problem, device)))


@pytest.mark.parametrize("view", [lambda x: x[..., :200], lambda x: x[..., 1:201], lambda x: x[..., ::2]])
def test_values_times_scales_give_the_input_back(view, where):
    x = view(torch.randn(3, 5, 400, device=where, dtype=torch.bfloat16))
    values, scale = quantize_fp8(x)
    assert (values.dtype, values.shape, scale.shape) == (torch.float8_e4m3fn, (3, 5, 200), (3, 5, 2))
    for block, part in enumerate((slice(128), slice(128, 200))):
        torch.testing.assert_close(scale[..., block], x[..., part].float().abs().amax(2) / 448)
        back = values[..., part].float() * scale[..., block, None]
        torch.testing.assert_close(back, x[..., part].float(), rtol=2**-4 + 1e-4, atol=2e-5)


def test_zeros_tiny_values_and_nan_stay_in_their_block(where):
    x = torch.ones(1, 512, device=where)
    x[0, :128], x[0, 130], x[0, 256:384] = 0, torch.nan, 2.0**-125
    values, scale = quantize_fp8(x)
    expected = torch.tensor([[1, torch.nan, 2.0**-126, 1 / 448]], device=where)
    torch.testing.assert_close(scale, expected, equal_nan=True, rtol=1e-6, atol=0)
    blocks = torch.tensor([0, torch.nan, 2, 448], device=where).repeat_interleave(128)
    torch.testing.assert_close(values.float()[0], blocks, equal_nan=True)


def test_no_rows_give_no_scales(where):
    assert [t.shape for t in quantize_fp8(torch.empty(0, 256, device=where))] == [(0, 256), (0, 2)]


def test_bad_input_is_refused():
    with pytest.raises(InputError, match=r"torch\.int32"):
        quantize_fp8(torch.ones(4, 4, dtype=torch.int32))
    with pytest.raises(NotImplementedError, match="no backward"):
        quantize_fp8(torch.ones(4, 4, requires_grad=True))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a", "sm_107a", "sm_120a"])
def test_the_kernel_compiles_without_a_gpu(arch):
    problem, device = OP.problem({"rows": 4096, "cols": 2880}), named(arch, "")
    kernel = OP.kernel(OP.ranked(OP.bucket(problem), device)[0], problem, device)
    assert b"quantize_fp8" in compile_kernel(OP, kernel, arch).read_bytes()
