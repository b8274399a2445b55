"""The FP8 tiles of the Hopper kernel stand in for one another, whichever way round their operands lie."""

import pytest
import torch

from tuner.kernels.grouped.hopper import space
from tuner.kernels.grouped.hopper.traits import Traits
from tuner.kernels.grouped.kinds import NAMES
from tuner.measure.tensors import SeededTensors
from tuner.measure.verify import Verifier
from tuner.runtime.kernel_cache import build
from tuner.spec import registry
from tuner.spec.device import H100

EPILOGUES = {
    "first": ("glu", {"out_dtype": "e4m3", "gather": True}),
    "second": ("quant", {}),
    "clamped": ("glu", {"activation": "swiglu_clamped", "layout": "interleaved", "bias": True, "prob": True}),
    "backward": ("dglu", {"out_dtype": "e4m3", "layout": "blocks32", "alpha": True, "w_major": "k"}),
}


def problem_of(name, rows):
    """K ends inside a k-block and inside a deep stage, and N inside a tile."""
    kind, options = EPILOGUES[name]
    op = registry.get(NAMES[kind])
    return op, op.problem({"experts": 40, "k": 1168, "n": 704, "rows": rows, "dtype": "e4m3", **options})


def one_config_of_each_way(name):
    """Over all buckets, one for each order of the operands, way to store, and way to share the maxima."""
    chosen = {}
    for rows in (8, 400, 30000):
        op, problem = problem_of(name, rows)
        for config in op.ranked(op.bucket(problem), H100):
            if config["impl"] == "cute":
                t = Traits.of(**space.compile_params(op.kind, config, problem))
                sharers = t.tile.cluster_size * t.shares_maxima
                chosen.setdefault((t.format.swapped, t.stores_boxes, sharers, t.tile.parts), config)
    return chosen


def test_a_quantised_result_may_be_shared_by_two_blocks_or_four():
    ways = one_config_of_each_way("first")
    assert {(swapped, sharers) for swapped, _, sharers, _ in ways} == {(False, 0), (True, 2), (True, 4)}


def test_one_token_with_a_long_k_spreads_over_half_of_the_device():
    """DeepSeek-V3 on one of eight ranks: 8 experts of 512 weight rows, which tall tiles cut into 16."""
    op = registry.get("grouped_gemm_glu")
    shape = {"experts": 256, "k": 7168, "n": 256, "rows": 8, "dtype": "e4m3", **EPILOGUES["first"][1]}
    assert 8 * 512 // op.ranked(op.bucket(op.problem(shape)), H100)[0]["tile_n"] == 64


def test_the_heuristic_avoids_tall_clusters_for_a_few_uneven_experts():
    """Mixtral's second product at 700 tokens: one expert over 256 rows would add a third wave to two."""
    op = registry.get("grouped_gemm_quant")
    problem = op.problem({"experts": 8, "k": 14336, "n": 4096, "rows": 1400})
    assert op.ranked(op.bucket(problem), H100)[0]["cluster"][0] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", EPILOGUES)
def test_all_tiles_give_the_same_bits(name, hopper):
    op, problem = problem_of(name, 2500)
    case, results = op.case(problem, "ragged", SeededTensors("cuda:0")), []
    verifier = Verifier(op, problem, case)
    for config in one_config_of_each_way(name).values():
        verifier.check(case.call(build(op, config, problem, hopper)))
        results.append([case.args[output].clone().view(torch.uint8) for output in case.outputs])
    assert len(results) > 1
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])
