"""How layers are split over stages, and what is refused. No worker starts."""

from dataclasses import replace

import pytest

from vattn import ConfigError
from vattn.cli.dry_run import report
from vattn.kvmem.spec import CacheSpec, StateSpec
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import check_settings_for_model
from vattn.workers.spec.pipeline.stages import common_layout, split_layers


@pytest.mark.parametrize(
    ("layers", "counts"), [(61, [31, 30]), (61, [15, 15, 16, 15]), (7, [2, 2, 2, 1]), (3, [1, 1, 1])]
)
def test_left_over_layers_spare_the_last_stage_and_then_the_first(layers, counts):
    stages = split_layers(layers, len(counts))
    assert [len(stage) for stage in stages] == counts
    assert [layer for stage in stages for layer in stage] == list(range(layers))


def test_the_common_layout_has_as_many_places_of_a_kind_as_any_one_stage_needs():
    full, state = CacheSpec(2, 64, 2), StateSpec(((4,),), (4,))
    layer_specs = [state, state, state, full] * 16
    specs, places = common_layout(layer_specs, 3)
    assert (specs.count(full), specs.count(state)) == (6, 17)
    assert [specs[place] for place in places] == layer_specs
    for stage in split_layers(64, 3):
        assert len({places[layer] for layer in stage}) == len(stage)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"pipeline_parallel_size": 3}, {}, "Lower it to 2 or less"),
        ({"keep_memory_on_restart": True}, {}, "--keep-memory-on-restart does not work"),
        ({}, {"vision": True}, "takes images.*Add --language-model-only"),
        ({}, {"encoder": True}, "is an encoder"),
        ({}, {"architecture": "OlmoForCausalLM"}, "runs on transformers' code.*Use --tensor-parallel-size"),
        ({}, {"shared_layers": 1}, "read the cache of earlier ones"),
        ({}, {"settings": {"hidden_size_per_layer_input": 16}}, "an embedding of its own"),
    ],
)
def test_what_stages_cannot_run_is_refused_with_what_can(tiny, settings, changes, message):
    config = EngineConfig(tiny, **{"pipeline_parallel_size": 2} | settings)
    with pytest.raises(ConfigError, match=message):
        check_settings_for_model(config, replace(config.read_model(), **changes))


def test_a_dry_run_counts_one_stages_cache(wordy):
    def row(name, stages):
        lines = report(EngineConfig(wordy, pipeline_parallel_size=stages), {}).splitlines()
        return next(line.strip().removeprefix(name).strip() for line in lines if name in line)

    assert row("layers of the stages", 2) == "1, 1"
    assert 2 * float(row("cache of a token", 2).split()[0]) == float(row("cache of a token", 1).split()[0])
