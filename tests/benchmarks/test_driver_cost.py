import json

from benchmarks import driver_cost


def test_each_case_is_measured_with_all_its_requests_decoding(capsys, monkeypatch):
    monkeypatch.setattr(driver_cost, "PREFILL_TOKENS", 1000)  # so that prompts come in chunks
    driver_cost.main(["--workers", "1", "2", "--running", "8", "--context", "16", "3000", "--steps", "20"])
    cases = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(case["workers"], case["context"]) for case in cases] == [(1, 16), (1, 3000), (2, 16), (2, 3000)]
    for case in cases:
        assert case["running"] == 8
        assert case["steps"] >= 20
        assert min(case["cpu_ms"], case["wall_ms"]) > 0
