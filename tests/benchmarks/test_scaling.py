from benchmarks import scaling


def test_whole_experts_are_tried_wherever_a_stage_has_several_ranks():
    assert [*map(str, scaling.layouts(3, has_experts=True))] == [
        *("-tp 1 -pp 1", "-tp 2 -pp 1", "-tp 2 -pp 1 -ep", "-tp 1 -pp 2"),
        *("-tp 3 -pp 1", "-tp 3 -pp 1 -ep", "-tp 1 -pp 3"),
    ]


def test_each_layout_gets_figures_or_the_reason_why_it_cannot_run(tiny, capsys):
    sizes = "--workers 3 --requests 2 --prompt-tokens 8 --output-tokens 2 --runs 1"
    scaling.main([tiny, "--device", "cpu", *sizes.split()])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1][0].isdigit() for row in rows] == [True, True, True, False, False]
    assert (rows[0][3], "Lower it to 2" in rows[4][1]) == ("1.00", True)
