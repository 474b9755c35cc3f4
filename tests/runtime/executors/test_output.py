"""A split model computes what the single worker does."""

import pytest
import ray

from tests.runtime.executors.faults import POOR_CEILING, POOR_FREE
from tests.runtime.executors.support import (
    FAULTS,
    SECOND_NODE,
    listeners,
    placement_groups,
    rank_processes,
    second_node_taken,
    split,
    wait_until_vacant,
)
from tests.support import SMOLLM2, assert_greedy, greedy, random_prompts, save_random_llama, token_ids
from vattn import LLM, SamplingParams

VOCABULARY, HEAD_BYTES = 251, 2 * 2 * 16 * 4  # K and V of one head, in two layers
PAGE, POOL_TOKENS = 4096, 256


def prompts(*lengths, seed=0):
    return random_prompts(lengths, seed, VOCABULARY)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Neither 2 nor 4 divides its vocabulary or its MLP, and 4 ranks are more than its KV heads."""
    sizes = {"vocab_size": VOCABULARY, "intermediate_size": 203}
    return save_random_llama(tmp_path_factory.mktemp("odd"), attention_bias=True, mlp_bias=True, **sizes)


@pytest.fixture(scope="module")
def single(odd):
    with LLM(odd, device="cpu") as llm:
        yield llm


@pytest.mark.parametrize(("backend", "size"), [("ray", 1), ("ray", 2), ("ray", 4), ("mp", 2)], scope="class")
class TestARandomLlama:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(two_nodes, odd, backend, size):
        memory = POOL_TOKENS * HEAD_BYTES * max(2 // size, 1)
        settings = {"kv_cache_memory": memory, "page_size": PAGE, "max_model_len": 200, "max_num_batched_tokens": 48}
        with second_node_taken():
            llm = split(odd, size, backend, **settings)
        with llm:
            yield llm
        wait_until_vacant()

    def test_each_rank_is_a_process_with_its_own_kv_heads(self, llm, backend, size):
        assert [("WorkerActor" in each.cmdline()[0]) for each in rank_processes()] == [backend == "ray"] * size
        assert llm.stats().token_bytes == HEAD_BYTES * max(2 // size, 1)

    def test_ranks_on_the_drivers_node_listen_on_loopback_only(self, llm, backend, size):
        ranks = [listeners(each) for each in rank_processes()]
        for address in llm._frontend.engine._executor.addresses:
            assert [ports.get(int(address.split(":")[1])) for ports in ranks].count("127.0.0.1") == 1
        for ports in ranks:  # the rendezvous and gloo too; an actor also has Ray's own port
            assert sum(ip != "127.0.0.1" for ip in ports.values()) <= (backend == "ray")

    def test_greedy_output_and_logprobs_are_the_single_workers(self, llm, single, odd):
        given, params = [*prompts(1, 70), [0, 62, 63, 125, 126, 250]], greedy(8, logprobs=3, prompt_logprobs=2)
        results, expected = llm.generate(given, params), single.generate(given, params)
        assert token_ids(results) == token_ids(expected)
        for ours, theirs in zip(results, expected, strict=True):
            assert_greedy(odd, ours)
            for mine, right in zip(scores(ours), scores(theirs), strict=True):
                assert mine == pytest.approx(right, abs=1e-3)

    def test_seeded_sampling_is_the_single_workers(self, llm, single):
        params = SamplingParams(n=2, seed=7, top_k=40, top_p=0.9, frequency_penalty=0.5, max_tokens=12, ignore_eos=True)
        [[first, second]] = drawn = token_ids(llm.generate(prompts(9), params))
        assert first != second
        assert drawn == token_ids(single.generate(prompts(9), params))

    def test_preemption_changes_nothing(self, llm, single):
        before, given = llm.stats().preemptions, prompts(10, 11, 12, 13, seed=1)
        assert token_ids(llm.generate(given, greedy(64))) == token_ids(single.generate(given, greedy(64)))
        assert llm.stats().preemptions > before

    def test_a_shared_prefix_changes_nothing(self, llm, single):
        prefix, *ends = prompts(70, 3, 5, seed=2)
        llm.generate([prefix], greedy(1))
        results = llm.generate(given := [prefix + end for end in ends], greedy(6))
        assert [result.num_cached_tokens for result in results] == [70, 70]
        assert token_ids(results) == token_ids(single.generate(given, greedy(6)))

    def test_sleep_changes_nothing(self, llm, single):
        llm.sleep()
        assert llm.stats().pool_bytes == 0
        llm.wake_up()
        assert token_ids(llm.generate(prompts(20), greedy(6))) == token_ids(single.generate(prompts(20), greedy(6)))


def scores(result):
    positions = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return [{token: each.logprob for token, each in position.items()} for position in positions]


def test_smollm2_on_three_ranks_over_two_nodes_gives_the_single_workers_output(on_ray, smollm2):
    given = ["The capital of France is", "def fibonacci(n):"]
    with split(SMOLLM2, 3, max_model_len=2048) as llm:
        [group] = placement_groups()
        assert set(group["bundles_to_node_id"].values()) == {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        [(_, port)] = [each.split(":") for each in llm._frontend.engine._executor.addresses if SECOND_NODE in each]
        assert [listeners(each).get(int(port)) for each in rank_processes()].count(SECOND_NODE) == 1
        assert llm.stats().token_bytes * 3 == smollm2.stats().token_bytes
        assert token_ids(llm.generate(given, greedy(12))) == token_ids(smollm2.generate(given, greedy(12)))


def test_the_driver_spends_only_what_the_poorest_rank_can_get(odd, single):
    given = prompts(60, 61, 62, 63, 64, 65)
    with split(odd, backend="mp", attention_backend=f"{FAULTS}:Poor", page_size=PAGE) as llm:
        assert llm.stats().ceiling_bytes == POOR_CEILING // 2  # two ranks share the machine
        assert token_ids(llm.generate(given, greedy(20))) == token_ids(single.generate(given, greedy(20)))
        assert POOR_FREE / 2 < llm.stats().peak_mapped_bytes <= POOR_FREE
