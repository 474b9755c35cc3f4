"""`serve run vattn.deploy.serve:build`, from its start to SIGTERM."""

import pickle
import signal
import sys
from dataclasses import replace

from tests.deploy.serve.cluster import serve_run, wait_for_processes
from tests.runtime.api.http.serving import ENDLESS, HELLO, events
from tests.support import greedy, spare_port
from vattn import LLM
from vattn.deploy.serve.sigterm import SigtermHook

COMPLETIONS = "/v1/completions"


def test_a_split_model_scales_up_from_nothing_outlives_a_worker_and_keeps_its_stream_on_sigterm(wordy):
    with LLM(wordy, device="cpu") as llm:
        wanted_reply = llm.chat(HELLO, greedy(20, ignore_eos=False))[0].outputs[0].text
        wanted_text = llm.generate("Hi", greedy(100))[0].outputs[0].text
    arguments = [f"model={wordy}", "device=cpu", "tensor_parallel_size=2", "min_replicas=0", "max_replicas=1"]
    options = ["--name", "split", "--route-prefix", "/split"]
    with serve_run(spare_port(), *options, "vattn.deploy.serve:build", *arguments) as cluster:
        site = cluster.site = replace(cluster.site, key=None, root="/split")
        cluster.wait_for_engines(0)
        site.ok("/health")
        assert cluster.by_engine("num_requests_running") == {}
        with site.openai() as client:
            chunks = client.chat.completions.create(
                model=wordy, messages=HELLO, temperature=0, max_tokens=20, stream=True
            )
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted_reply

        workers, replicas = cluster.processes("ray::WorkerActor"), cluster.by_engine("steps_total")
        assert len(workers) == 2
        body = {"prompt": "Hi", "max_tokens": 100, "temperature": 0, "ignore_eos": True, "stream": True}
        with site.open(COMPLETIONS, body) as connection:
            response = connection.getresponse()
            workers.pop().kill()
            assert "".join(event["choices"][0]["text"] for event in events(response.read())) == wanted_text
        wait_for_processes(lambda: cluster.by_engine("worker_restarts_total") == dict.fromkeys(replicas, 1))

        with site.open(COMPLETIONS, ENDLESS | {"stream": True}) as connection:
            response = connection.getresponse()
            with cluster.stopping(signal.SIGTERM):
                wait_for_processes(lambda: site.send("/health/live")[0] != 200)
                for _ in range(200):
                    assert (line := response.readline()) == b"\n" or b'"finish_reason":null' in line
                assert (cluster.process.poll(), len(cluster.processes("ray::WorkerActor"))) == (None, 2)
                response.close()
                connection.close()


def test_sigterm_is_left_alone_where_serve_run_did_not_start_ray(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/usr/bin/serve", "run", "vattn.deploy.serve:build"])
    handler = signal.getsignal(signal.SIGTERM)
    assert pickle.loads(pickle.dumps(SigtermHook())) is None
    assert signal.getsignal(signal.SIGTERM) is handler
