"""Logging for errors that come in floods."""

import logging
import time

_QUIET_SECONDS = 10


class ThrottledLog:
    """Logs the first message of each kind at once, then one every few seconds, with a count."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._seen: dict[str, tuple[float, int]] = {}

    def warning(self, kind: str, message: str, cause: BaseException | None = None) -> None:
        now = time.monotonic()
        quiet_until, skipped = self._seen.get(kind, (now, 0))
        if now < quiet_until and not self._logger.isEnabledFor(logging.DEBUG):
            self._seen[kind] = (quiet_until, skipped + 1)
            return
        self._seen[kind] = (now + _QUIET_SECONDS, 0)
        self._logger.warning("%s%s", message, f" (and {skipped} more like it)" if skipped else "", exc_info=cause)
