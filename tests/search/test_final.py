"""Who reaches a final, among the implementations of the layer's sort."""

import pytest

from tuner.measure.compiler import CompilePool
from tuner.measure.failures import Failure
from tuner.search.final import challengers
from tuner.search.jobs import Job, Options
from tuner.search.tuning import tuning_for
from tuner.spec import registry
from tuner.spec.device import H100
from tuner.spec.records import Outcome

WRONG = Failure(Outcome.WRONG_RESULT, "wrong")


@pytest.mark.parametrize(
    ("cute", "triton", "finalists"),
    [
        (5.8, 5.4, ["cute"] * 4),
        (20.0, 17.1, ["cute"] * 4),
        (20.0, 16.9, ["triton", "cute", "cute"]),
        (WRONG, 5.4, ["triton"]),
    ],
)
def test_a_fallback_needs_a_clear_lead_over_a_kernel_that_works(cute, triton, finalists):
    op = registry.get("moe_sort")
    job = Job(op, op.problem({"experts": 128, "top_k": 8, "tokens": 8}), H100)
    with CompilePool(60) as pool:
        tuning = tuning_for(job, Options(trials=1), pool)
    for candidate in tuning.log.candidates:
        tuning.record(candidate, {"cute": cute, "triton": triton, "torch": 100.0}[candidate.config["impl"]])
    assert [one.config["impl"] for one in challengers(tuning.log)] == finalists
