"""The package's one logger. With no logging set up, its warnings go to standard error."""

import logging

_MOST_TOPICS = 64
_logger = logging.getLogger("gradwatch")


def warn(message: str) -> None:
    _logger.warning("gradwatch: %s", " ".join(message.split()))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def topic_of(error: BaseException, otherwise: str = "") -> str:
    """A name that PyTorch lacks is one topic, whichever objects lack it."""
    return (isinstance(error, AttributeError) and error.name) or otherwise or describe(error)


class SayOnce:
    """Warns once of each topic."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._topics: set[str] = set()

    def __call__(self, message: str, topic: str = "") -> None:
        if (topic := topic or message) not in self._topics and len(self._topics) < _MOST_TOPICS:
            self._topics.add(topic)
            warn(f"rank {self._rank}: {message}")

    def failure(self, what: str, error: Exception) -> None:
        self(f"{what} ({describe(error)}). Training goes on.", topic_of(error, what))


def say_unwatched(error: Exception) -> None:
    warn(f"the job runs unwatched: {describe(error)}")
