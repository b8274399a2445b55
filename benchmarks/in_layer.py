"""The experts layer on the shipped winners, beside itself on the heuristic: python -m benchmarks.in_layer

A sweep times each product alone, while in a layer they overlap. It needs a GPU, and a database without
winners for these models.
"""

import os
from statistics import geometric_mean, median

import torch

from benchmarks.shapes import DEEPSEEK_RANK, GRANITE, QWEN3_30B, QWEN3_NEXT, Shape
from benchmarks.triton_layer import inputs_of, ours
from tuner.measure.clock import Clock
from tuner.runtime import dispatch, session, shipped

MODELS = [QWEN3_30B, GRANITE, QWEN3_NEXT, DEEPSEEK_RANK]
TOKENS = (1, 3, 16, 100, 700, 3000)


def captured(inputs, clock, with_winners):
    """A graph keeps the kernels that it captured, whatever dispatch chooses later."""
    os.environ["TUNER_SHIPPED"] = str(int(with_winners))
    for module in (session, dispatch, shipped):
        module.reset()
    return {case: clock.capture(ours(*tensors)) for case, tensors in inputs.items()}


def main():
    clock, ratios = Clock(torch.device("cuda:0")), []
    shapes = [Shape(*model, tokens) for model in MODELS for tokens in TOKENS]
    inputs = {(dtype, shape): inputs_of(shape, dtype) for dtype in ("bf16", "fp8") for shape in shapes}
    heuristic, winners = captured(inputs, clock, False), captured(inputs, clock, True)
    print(f"{'':21}tokens  heuristic, us  winners, us")
    for case in inputs:
        dtype, shape = case
        samples = clock.rounds({0: heuristic[case], 1: winners[case]}, 61 if shape.tokens <= 100 else 15)
        before, after = map(median, samples.values())
        print(f"{dtype:5}{shape.model:16}{shape.tokens:6}{before:15.1f}{after:13.1f}", flush=True)
        ratios.append(after / before)
    print(f"over the heuristic: {geometric_mean(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main()
