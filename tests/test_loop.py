"""Run a model, tune what it missed, and the next run is tuned."""

import json

import pytest

from tests.support.servers import python
from tuner.db.misses import stored_misses
from tuner.db.store import Store

MODEL = """if True:
    import json, torch, tuner
    from tests.support.scale import block_run
    from tuner.kernels.grouped.operators import GROUPED_GEMM_GLU as op
    from tuner.ops import grouped_gemm_glu
    from tuner.runtime import misses, sources

    misses.SERVICE_WAIT_S = sources.SERVICE_WAIT_S = 30
    bind, bound = op.bind, []
    op.bind = lambda config, *rest: bound.append(config) or bind(config, *rest)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, w = torch.randn(30, 64, device=device).bfloat16(), torch.randn(2, 64, 64, device=device).bfloat16()
    offsets = torch.tensor([30, 30], dtype=torch.int32, device=device)
    for _ in range(5):
        out = grouped_gemm_glu(x, w, offsets)
    gate, up = (x.float() @ w[0].float().T).chunk(2, dim=1)
    torch.testing.assert_close(out.float(), torch.nn.functional.silu(gate) * up, rtol=0.03, atol=0.1)
    block_run(x)
    choice = tuner.lookup(op, experts=2, k=64, n=32, rows=30)
    assert bound == [choice.config]
    print(json.dumps(choice.to_json()))
"""


def run_model(**env):
    ran = python(MODEL, **env)
    assert (ran.returncode, ran.stderr) == (0, "")
    return json.loads(ran.stdout)


def tune_misses():
    ran = python("from tuner.cli import main; main()", "sweep", "--misses", "--trials", 3)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout + ran.stderr


@pytest.mark.parametrize("fleet", [False, True], ids=["one machine", "a fleet"])
def test_the_next_run_is_tuned(fleet, service, command, monkeypatch, tmp_path):
    host, central = {}, str(tmp_path / "central.db")
    if fleet:
        monkeypatch.setenv(
            "TUNER_URL", str(service(central, token="client", publish_token="publish").base_url)
        )
        monkeypatch.setenv("TUNER_PUBLISH_TOKEN", "publish")
        host = {"TUNER_TOKEN": "client", "TUNER_PUBLISH_TOKEN": "", "TUNER_CACHE_DIR": str(tmp_path / "host")}
        host["TUNER_DB"] = str(tmp_path / "none.db")

    assert run_model(**host)["source"] == "heuristic"
    noted = {miss["op"]: miss["calls"] for miss in command("show", "--misses", "--json").json()}
    assert noted == {"grouped_gemm_glu": 5, "scale": 1}
    assert "scale" in tune_misses(), "an operator that the sweep was not given is listed"

    choice = run_model(**host)
    assert (choice["source"], choice["config"]) == (
        "tuned",
        command("show", "--json").json()["winners"][0]["config"],
    )
    assert [miss["op"] for miss in command("show", "--misses", "--json").json()] == ["scale"]
    if fleet:
        with Store(central, "read") as store:
            assert [miss.calls for miss in stored_misses(store)] == [2]
