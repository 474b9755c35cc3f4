"""Starts the engines of several models, one after another and within the budgets for weights."""

import contextlib
import logging
from collections.abc import Sequence

from vattn.kvmem.sizes import format_size
from vattn.runtime.engine.factory import replicas_of
from vattn.runtime.engine.startup import check_settings_for_model
from vattn.runtime.executors.settings import local_device, with_worker_process, worker_config
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.multimodel.budgets import Footprint, awake_budgets, check_fits_budget, footprint_of, host_budget
from vattn.runtime.multimodel.policy import Model, Policy, State
from vattn.runtime.multimodel.settings import ModelSpec, SharingSettings, naming_model
from vattn.runtime.multimodel.switcher import Switcher, host_bytes_of

log = logging.getLogger(__name__)


def load_models(specs: Sequence[ModelSpec], settings: SharingSettings) -> Switcher:
    """Every model's settings are checked before the first is loaded. If one fails to load, all are closed.

    The last model loads first. So the models that are awake at the end are those that are listed first.
    """
    footprints = [_checked_footprint(spec) for spec in specs]
    policy = Policy([], awake_budgets(footprints, settings), host_budget(settings), settings.model_turn_seconds)
    frontends: dict[Model, Frontend] = {}

    def make_room(model: Model) -> None:
        while not policy.has_room(model):
            other, level = policy.put_to_sleep(policy.neighbors(model)[-1])
            frontends[other].engine.sleep(level)
            other.state, other.host_bytes = State.ASLEEP, host_bytes_of(frontends[other].engine)

    with contextlib.ExitStack() as on_failure:
        for spec, footprint in reversed([*zip(specs, footprints, strict=True)]):
            make_room(model := Model(footprint.devices, footprint.weight_bytes, footprint.copy_bytes))
            with naming_model(footprint.name):
                frontends[model] = frontend = Frontend(with_worker_process(spec.config))
            on_failure.callback(frontend.close)
            loaded = footprint._replace(worker_weight_bytes=replicas_of(frontend.engine)[0].stats().weight_bytes)
            check_fits_budget(loaded, settings)
            model.weight_bytes, model.copy_bytes = loaded.weight_bytes, loaded.copy_bytes
            make_room(model)  # The estimate may have been too low.
            policy.models.insert(0, model)
            log.info("Loaded %s, with %s of weights.", loaded.name, format_size(loaded.copy_bytes))
        on_failure.pop_all()
    for device, budget in policy.max_awake_bytes.items():
        log.info("Awake models may have %s of weights on %s. See --max-awake-weights.", format_size(budget), device)
    return Switcher([each.name for each in footprints], [frontends[model] for model in policy.models], policy)


def _checked_footprint(spec: ModelSpec) -> Footprint:
    config, name = spec.config, spec.names[0]
    with naming_model(name):
        model = config.read_model()
        check_settings_for_model(config, model)
        return footprint_of(name, config, worker_config(config, model, local_device(config)))
