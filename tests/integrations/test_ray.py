from importlib.util import find_spec

import pytest

import tuner
from tests.local_ray import local_cluster
from tests.toys import Toy
from tuner.db.store import Store
from tuner.search.jobs import Measured


@pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")
def test_a_lost_nodes_buckets_are_finished_on_the_other(caplog):
    op = Toy(tuple(("right", delay) for delay in (20, 21, 22, 23, 24, 2)))
    shapes, started = [{"rows": 2**power} for power in range(3, 7)], set()
    with local_cluster(2) as (cluster, nodes):

        def kill_a_node_once_both_are_at_work(event):
            if isinstance(event, Measured) and len(nodes) == 2:
                started.add(event.key.bucket.upper["rows"])
                with Store() as store:
                    assert event.trial in store.trials(event.key)
                if {8, 32} <= started:
                    cluster.remove_node(nodes.pop(), allow_graceful=False)

        report = tuner.sweep(
            op, shapes, sampler="grid", ray=cluster.address, progress=kill_a_node_once_both_are_at_work
        )
    assert len(report.devices) == 2 and "a node was lost" in caplog.text
    assert [result.winner.config["delay"] for result in report.results] == [2] * 4
    with Store() as store:
        assert [len(store.trials(result.key)) for result in report.results] == [6] * 4
