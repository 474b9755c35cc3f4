"""Tells the user how to go on after a batch job has stopped early, whatever stopped it."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator

from vattn.deploy.batch.output import Output, OutputLostError
from vattn.deploy.batch.reading import Input
from vattn.runtime.errors import EngineError

log = logging.getLogger(__name__)


def how_to_resume(lines: Input, output: Output) -> str:
    saved = f"{output.saved_rows} of {lines.count} rows are saved"
    if lines.has_changed():
        return (
            f"{saved}, but they answer the earlier content of {lines.path}. To resume, restore that content and run "
            f"the same command again. To answer the new content, choose another --output-file or delete {output.path}."
        )
    return f"{saved}; run the same command again to resume."


@contextlib.contextmanager
def explaining_stops(lines: Input, output: Output) -> Iterator[None]:
    """Add `how_to_resume` to an engine's error and to Ctrl-C."""
    try:
        yield
    except OutputLostError:
        raise
    except EngineError as error:
        raise EngineError(f"{str(error).rstrip('.')}. {how_to_resume(lines, output)}") from error
    except KeyboardInterrupt:
        log.info("Interrupted. %s", how_to_resume(lines, output))
        raise


@contextlib.contextmanager
def exiting_on_sigterm(lines: Input, output: Output) -> Iterator[None]:
    """On SIGTERM, sync the saved rows, say how to resume, and exit at once. The workers end with this process.

    Without a handler, the first process of a container would ignore the signal. The handler raises nothing, because an
    import can swallow an exception, and a row that it interrupted could be written twice.
    """

    def stop(*_: object) -> None:
        try:
            output.sync()
            log.info("Stopped by SIGTERM. %s", how_to_resume(lines, output))
        except EngineError as error:
            log.error("Stopped by SIGTERM. %s", error)
        finally:
            os._exit(128 + signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
