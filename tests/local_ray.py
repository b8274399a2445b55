"""A real Ray cluster of CPU nodes that stays on this machine's loopback interface."""

import os
import sys
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest import mock


@contextmanager
def local_cluster(nodes):
    """The cluster and its working nodes. The head has no CPU, so any of them may be killed."""
    with TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        settings = {
            "HOME": folder,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this confines Ray to loopback.
        }
        with mock.patch.dict(os.environ, settings):
            from ray._private.ray_constants import ENABLE_RAY_CLUSTER
            from ray.cluster_utils import Cluster

            assert not ENABLE_RAY_CLUSTER, "Ray was imported before it could be confined to loopback"
            shared = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "no_monitor": True}
            # Even with the dashboard and statistics off, this server would call cloud metadata addresses.
            with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
                cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **shared})
            try:
                yield cluster, [cluster.add_node(num_cpus=1, **shared) for _ in range(nodes)]
            finally:
                cluster.shutdown()
