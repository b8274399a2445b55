"""The host side: from an operator's arguments to a call of the compiled kernel."""

from typing import Any

from torch import Tensor

from tuner.kernels.grouped.fields import Constants
from tuner.spec.config import Config
from tuner.spec.device import Device
from tuner.spec.operator import Launch
from tuner.spec.problem import Problem


def suits_tma(tensor: Tensor, contiguous: int) -> bool:
    """Whether one dimension is contiguous, and every run of it starts at a multiple of 16 bytes."""
    strides = list(tensor.stride())
    return (
        strides.pop(contiguous) == 1
        and tensor.data_ptr() % 16 == 0
        and all(stride > 0 and stride % 8 == 0 for stride in strides)
    )


def _side(tensor: Tensor) -> tuple[int, int, int, int]:
    """The fields of an `arguments.Side`."""
    width, strides = tensor.element_size(), tensor.stride()
    return tensor.data_ptr(), strides[0] * width, strides[-1] * width, width


def _box_rows(tile_m: int, problem: Problem) -> int:
    """About a group's rows: whatever a box holds beyond them is loaded for nothing, or slowly zero-filled."""
    typical = (2 << max(problem["rows"] - 1, 0).bit_length()) // problem["experts"]
    return min(32, tile_m, 1 << max(typical, tile_m // 8).bit_length() - 1)


def bind(config: Config, problem: Problem, device: Device, compiled: Any) -> Launch:
    cluster_size = config["cluster"][0] * config["cluster"][1]
    stages, band, box_rows = config["stages"], config["band"], _box_rows(config["tile_m"], problem)
    blocks = device.sm_count - device.sm_count % cluster_size
    clamped = problem["activation"] == "swiglu_clamped"

    def launch(
        x: Tensor,
        w: Tensor,
        offsets: Tensor,
        out: Tensor,
        preact: Tensor | None,
        bias: Tensor | None,
        alpha: Tensor | None,
        prob: Tensor | None,
        gather: Tensor | None,
        constants: Constants,
    ) -> None:
        compiled(
            x,
            w,
            offsets,
            out,
            preact,
            None if bias is None else _side(bias),
            None if alpha is None else _side(alpha),
            None if prob is None else _side(prob),
            None if gather is None else _side(gather),
            constants if clamped else None,
            stages,
            band,
            box_rows,
            blocks,
        )

    return launch if problem["aligned"] else _through_copies(launch, problem)


def _through_copies(launch: Launch, problem: Problem) -> Launch:
    """Serve tensors that TMA cannot address by copying them, with N and K padded to multiples of 8."""
    n, k, k_major = problem["n"], problem["k"], problem["w_major"] == "k"
    wide_n, wide_k = n + -n % 8, k + -k % 8

    def columns(tensor: Tensor) -> Tensor:
        """The real part of a dimension 1 that holds gates and ups, padded or not, with one shape for both."""
        if problem["layout"] == "halves":
            return tensor.unflatten(1, (2, -1))[:, :, :n]
        return tensor[:, : 2 * n]

    def copying(
        x: Tensor,
        w: Tensor,
        offsets: Tensor,
        out: Tensor,
        preact: Tensor | None,
        bias: Tensor | None,
        *rest: Any,
    ) -> None:
        wide_x, wide_w, wide_out, wide_preact, wide_bias = x, w, out, preact, bias
        if wide_k != k or not suits_tma(x, 1):
            wide_x = x.new_zeros((len(x), wide_k))
            wide_x[:, :k] = x
        if (wide_n, wide_k) != (n, k) or not suits_tma(w, 2 if k_major else 1):
            shape = (len(w), 2 * wide_n, wide_k)
            wide_w = (
                w.new_zeros(shape) if k_major else w.new_zeros((len(w), wide_k, 2 * wide_n)).transpose(1, 2)
            )
            columns(wide_w)[..., :k] = columns(w)
        if wide_n != n or not suits_tma(out, 1):
            wide_out = out.new_empty((len(out), wide_n))
        if wide_n != n and preact is not None:
            wide_preact = preact.new_empty((len(preact), 2 * wide_n))
        if wide_n != n and bias is not None:
            wide_bias = bias.new_zeros((len(bias), 2 * wide_n))
            columns(wide_bias).copy_(columns(bias))
        launch(wide_x, wide_w, offsets.contiguous(), wide_out, wide_preact, wide_bias, *rest)
        if wide_out is not out:
            out.copy_(wide_out[:, :n])
        if wide_preact is not preact and preact is not None and wide_preact is not None:
            columns(preact).copy_(columns(wide_preact))

    return copying
