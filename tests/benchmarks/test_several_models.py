import json

from benchmarks import several_models


def test_every_reply_of_a_skewed_trace_is_its_models(tiny, capsys):
    """This also runs `vattn serve` with a config file that lists the models."""
    sizes = {"requests": 12, "rate": 100, "prompt_tokens": 8, "output_tokens": 4, "wakes": 2, "rounds": 0}
    several_models.main(tiny, models=3, awake=1, device="cpu", turn_seconds=0.05, **sizes)
    lines = {line["what"]: line for line in map(json.loads, capsys.readouterr().out.splitlines())}
    assert lines["first token of a sleeping model"]["requests"] == 2
    assert lines["skewed trace"]["wakes"] >= 2
    assert lines["replies"]["count"] == lines["replies"]["from_their_model"] == 14
