"""The mixture-of-experts shapes that the benchmarks run, and their routing."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Shape:
    model: str
    experts: int
    top_k: int
    hidden: int
    width: int
    tokens: int
    skew: float = 0.5
    """The deviation of the router's per-expert bias; its logits have deviation 1."""

    @property
    def fields(self) -> dict[str, int]:
        """The shape as `tuner.sweep` and `tuner.lookup` take it."""
        return {"experts": self.experts, "k": self.hidden, "n": self.width, "rows": self.tokens * self.top_k}

    @property
    def timing(self) -> dict[str, Any]:
        """For `Clock.time`. Short calls scatter by a microsecond, and only long ones meet the power limit."""
        rounds = 300 if self.tokens <= 16 else 21
        return {"rounds": rounds} if self.tokens > 1024 else {"rounds": rounds, "warm_s": 0.05}

    def routing(self) -> "torch.return_types.topk":
        """Each token's largest logits, and their experts."""
        import torch

        generator = torch.Generator().manual_seed(0)
        bias = self.skew * torch.randn(self.experts, generator=generator)
        logits = torch.randn(self.tokens, self.experts, generator=generator) + bias
        return logits.topk(self.top_k)

    def group_sizes(self) -> "torch.Tensor":
        return self.routing().indices.flatten().bincount(minlength=self.experts)


# A model is the first five fields of a `Shape`.
QWEN3_30B = ("Qwen3-30B-A3B", 128, 8, 2048, 768)
QWEN3_235B = ("Qwen3-235B-A22B", 128, 8, 4096, 1536)
QWEN3_NEXT = ("Qwen3-Next-80B", 512, 10, 2048, 512)
MIXTRAL = ("Mixtral-8x7B", 8, 2, 4096, 14336)
GPT_OSS = ("gpt-oss-20b", 32, 4, 2880, 2880)
GLM_AIR = ("GLM-4.5-Air", 128, 8, 4096, 1408)
GRANITE = ("granite 3B", 40, 8, 1536, 512)
PHI = ("Phi-3.5-MoE", 16, 2, 4096, 6400)
DEEPSEEK_LITE = ("DeepSeek-V2-Lite", 64, 6, 2048, 1408)
DEEPSEEK_RANK = ("DeepSeek-V3 / 8", 256, 8, 7168, 256)

TWENTY = [
    Shape(*model, tokens)
    for model in (QWEN3_30B, MIXTRAL, GPT_OSS, QWEN3_NEXT)
    for tokens in (1, 16, 256, 2048, 16384)
]

HELD_OUT = [
    Shape(*model, tokens, skew)
    for model in (DEEPSEEK_LITE, PHI, QWEN3_235B)
    for tokens in (5, 300, 5000)
    for skew in (0.0, 1.5)
]
"""Shapes that neither the kernel nor its cost model was fitted to, under even and heavily skewed routing."""

LAYERS = [shape for shape in TWENTY if shape.model != "gpt-oss-20b"]
OTHER_LAYERS = [
    replace(shape, tokens=tokens, skew=0.5)
    for shape in HELD_OUT[:12:6]
    for tokens in (1, 16, 256, 2048, 16384)
]
