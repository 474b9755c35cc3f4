import contextlib

import psutil
import ray

from tests.forked_ranks import is_forked_rank
from tests.support import wait_until
from vattn import LLM
from vattn.runtime.engine.factory import replicas_of

SECOND_NODE = "127.0.0.2"
FAULTS = "tests.runtime.executors.faults"


def split(model, size=2, backend="ray", device="cpu", **settings):
    return LLM(model, device=device, tensor_parallel_size=size, distributed_executor_backend=backend, **settings)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def rank_processes():
    """Of either back end, among this process's descendants."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline())
            if title.startswith("ray::WorkerActor") or "rank_process import main" in title or is_forked_rank(process):
                found.append(process)
    return found


def listeners(process):
    """The addresses that it listens on, by port."""
    sockets = [each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    return {port: ip.removeprefix("::ffff:") for ip, port in sockets}


def kill_whole_node(cluster, node):
    """Ray kills only its own processes. The node's ranks would go on for a moment, long enough to finish a request."""
    workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
    cluster.remove_node(node, allow_graceful=False)
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    wait_until(lambda: not any(map(is_alive, workers)))


def placement_groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


@contextlib.contextmanager
def second_node_taken():
    """Ranks that start in this block land on the head. Otherwise Ray picks any node on which they fit."""
    [node] = (node for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] == SECOND_NODE)
    group = ray.util.placement_group([{name: node["Resources"][name] for name in ("CPU", "GPU", "memory")}])
    try:
        assert group.wait(60)
        yield
    finally:
        ray.util.remove_placement_group(group)


def wait_until_vacant():
    def all_free():
        free, total = ray.available_resources(), ray.cluster_resources()
        return all(free.get(name) == total[name] for name in ("CPU", "GPU"))

    wait_until(lambda: not rank_processes())
    wait_until(lambda: not placement_groups())
    wait_until(lambda: all(actor["State"] == "DEAD" for actor in ray._private.state.actors().values()))
    wait_until(all_free)


def rank_process(llm, rank, replica=0):
    port = int(replicas_of(llm._frontend.engine)[replica]._executor.addresses[rank].split(":")[1])
    return next(process for process in rank_processes() if port in listeners(process))
