"""Puts one of several engines to sleep, at the start and while serving."""

import logging

from vattn.runtime.engine.factory import AnyEngine, replicas_of
from vattn.runtime.errors import EngineError
from vattn.runtime.multimodel.policy import DROP_WEIGHTS

log = logging.getLogger(__name__)


def sleep_engine(name: str, engine: AnyEngine, level: int) -> None:
    """It leaves the device even if the host lacks memory for its weights. A failure shows in `engine.error`."""
    try:
        engine.sleep(level)
    except EngineError as error:
        if level != DROP_WEIGHTS and not engine.error:
            log.warning("%s will read its checkpoint again when it wakes. See --max-host-weights. %s", name, error)
            sleep_engine(name, engine, DROP_WEIGHTS)


def host_bytes_of(engine: AnyEngine) -> int:
    return sum(each.stats().host_weight_bytes for each in replicas_of(engine) if not each.error)
