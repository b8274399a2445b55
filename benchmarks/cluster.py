"""Times one evenly divisible sweep on one and on two local Ray nodes.

    python -m benchmarks.cluster

The candidates wait rather than compute, as they would on a node's own GPU, so two nodes fit on one machine.
"""

import os
import tempfile

import tuner
from tests.local_ray import local_cluster
from tests.toys import Toy


def seconds(nodes):
    op = Toy(tuple(("right", delay) for delay in range(20, 60, 2)))
    shapes = [{"rows": 2**power, "cols": cols} for power in range(2, 10) for cols in (8, 16)]
    with tempfile.TemporaryDirectory() as folder, local_cluster(nodes) as (cluster, _):
        report = tuner.sweep(
            op, shapes, sampler="grid", ray=cluster.address, db=os.path.join(folder, "tuner.db")
        )
    assert report.ok
    print(f"{nodes} node(s): {report.seconds:.1f} s, of which {report.startup_seconds:.1f} s start-up")
    return report.seconds


if __name__ == "__main__":
    print(f"two nodes are {seconds(1) / seconds(2):.2f} times as fast as one (target: 1.7)")
