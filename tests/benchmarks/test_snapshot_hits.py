import json

from benchmarks import snapshot_hits

TEMPLATE = """
{%- for message in messages -%}
<start>{{ message.role }}
{% if loop.last and message.reasoning_content %}<think>
{{ message.reasoning_content[:20] }}</think>{% endif %}{{ message.content[:100] }}<end>
{% endfor -%}
{%- if add_generation_prompt %}<start>assistant
<think>
{% endif -%}
"""


def report(capsys, *arguments):
    snapshot_hits.main(list(map(str, arguments)))
    return json.loads(capsys.readouterr().out)


def test_a_shared_prefix_is_a_hit_one_use_later_than_with_free_snapshots(tmp_path, capsys):
    lines = (json.dumps({"input_length": 1500, "output_length": 3, "hash_ids": [0, 1, last]}) for last in (2, 3, 4))
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    found = report(capsys, tmp_path / "trace.jsonl")
    assert (found["hit_tokens"], found["ideal_hit_tokens"], found["ratio"]) == (1024, 2048, 0.5)


def test_chats_whose_thoughts_are_dropped_hit_nearly_all_that_they_could(tmp_path, capsys):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    found = report(capsys, tmp_path / "chat.jinja", "--conversations", 1)
    assert 0.95 < found["ratio"] <= 1
    assert found["ideal_hit_rate"] > 0.5
