import json

from benchmarks import prefix_hits


def test_both_caches_hit_what_a_trace_repeats_until_it_is_evicted(tmp_path, capsys):
    requests = [
        (2048, [0, 1, 2, 3]),
        (1500, [0, 1, 4]),  # two blocks
        (2048, [0, 1, 2, 3]),  # all but the last token, or the last 16
        (9000, list(range(10, 28))),  # longer than the pool
        (4090, list(range(30, 38))),  # fills the pool
        (2048, [0, 1, 2, 3]),
    ]
    lines = (json.dumps({"input_length": length, "output_length": 3, "hash_ids": ids}) for length, ids in requests)
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    prefix_hits.main(tmp_path / "trace.jsonl", pool_tokens=4096)
    report = json.loads(capsys.readouterr().out)
    assert (report["requests"], report["too_long"]) == (5, 1)
    assert report["hit_tokens"] == 1024 + 2047
    assert report["block_lru_hit_tokens"] == 1024 + 2032 + 16
