"""Starts the engines of several models, one after another and within the budgets for weights."""

import contextlib
import logging
import time
from collections.abc import Sequence

from vattn.kvmem.sizes import format_size
from vattn.runtime.engine.startup import check_settings_for_model
from vattn.runtime.executors.settings import local_device, with_worker_process, worker_config
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.multimodel.budgets import Footprint, awake_budgets, check_fits_budget, footprint_of, host_budget
from vattn.runtime.multimodel.policy import Model, Policy, State
from vattn.runtime.multimodel.settings import ModelSpec, SharingSettings, naming_model
from vattn.runtime.multimodel.sleeping import host_bytes_of, sleep_engine
from vattn.runtime.multimodel.switcher import Switcher

log = logging.getLogger(__name__)


def load_models(specs: Sequence[ModelSpec], settings: SharingSettings) -> Switcher:
    """Every model's config is checked before the first is loaded. If one fails to load, all are closed.

    The last model loads first. So the models that are awake at the end are those that are listed first.
    """
    footprints = [_checked_footprint(spec) for spec in specs]
    models = [Model(each.devices, each.weight_bytes, each.copy_bytes, state=State.ASLEEP) for each in footprints]
    policy = Policy(models, awake_budgets(footprints, settings), host_budget(settings), settings.model_turn_seconds)
    policy.plan_copies()
    names, frontends = [each.name for each in footprints], dict[Model, Frontend]()

    def sleep(model: Model) -> None:
        engine = frontends[model].engine
        sleep_engine(names[models.index(model)], engine, policy.put_to_sleep(model, time.monotonic()).level)
        model.state, model.host_bytes = State.ASLEEP, host_bytes_of(engine)

    def make_room(model: Model) -> None:
        while not policy.has_room(model):
            sleep(policy.neighbors(model)[-1])

    with contextlib.ExitStack() as on_failure:
        for spec, estimate, model in reversed([*zip(specs, footprints, models, strict=True)]):
            make_room(model)
            with naming_model(estimate.name):
                frontends[model] = frontend = Frontend(with_worker_process(spec.config))
                on_failure.callback(frontend.close)
                loaded = estimate._replace(worker_weight_bytes=frontend.engine.stats().weight_bytes)
                check_fits_budget(loaded, settings)
                model.weight_bytes, model.copy_bytes = loaded.weight_bytes, loaded.copy_bytes
                make_room(model)  # The estimate may have been too low.
                if model.host_bytes:  # Pinning the copy takes seconds, which no request should have to wait for.
                    sleep(model)
                    frontend.engine.wake_up()
            model.state = State.AWAKE
            log.info(
                "Loaded %s, with %s of weights. %s", loaded.name, format_size(loaded.copy_bytes), frontend.start_report
            )
        on_failure.pop_all()
    for device, budget in policy.max_awake_bytes.items():
        log.info("Awake models may have %s of weights on %s. See --max-awake-weights.", format_size(budget), device)
    return Switcher(names, [frontends[model] for model in models], policy)


def _checked_footprint(spec: ModelSpec) -> Footprint:
    config, name = spec.config, spec.names[0]
    with naming_model(name):
        model = config.read_model()
        check_settings_for_model(config, model)
        return footprint_of(name, config, worker_config(config, model, local_device(config)))
