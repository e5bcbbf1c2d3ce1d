"""The package's one logger. With no logging set up, its warnings go to standard error."""

import contextlib
import logging
from collections.abc import Iterator

_logger = logging.getLogger("gradwatch")


def warn(message: str) -> None:
    _logger.warning("gradwatch: %s", " ".join(message.split()))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


@contextlib.contextmanager
def unwatched_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"the job runs unwatched: {describe(error)}")
