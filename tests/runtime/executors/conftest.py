import os
import tempfile

import pytest
from ray.cluster_utils import Cluster

from tests.deploy.checkout import ROOT
from tests.runtime.executors.support import SECOND_NODE, wait_until_vacant
from vattn.runtime.executors import ray_cluster


@pytest.fixture(scope="package")
def two_nodes():
    """A head with two cores, and a node with one core and two GPUs that do not exist."""
    # pytest's folders are too deep for the paths of Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setattr(ray_cluster, "ATTEMPT_SECONDS", 60)  # a busy machine must not change the placement
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
        try:
            nodes.add_node(num_cpus=1, num_gpus=2, node_ip_address=SECOND_NODE)
            patch.setenv("RAY_ADDRESS", nodes.address)
            with ray_cluster.connect():
                yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture
def on_ray(two_nodes):
    """The cluster, which the test must leave as it found it."""
    yield two_nodes
    wait_until_vacant()
