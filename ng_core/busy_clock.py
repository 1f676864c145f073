"""A clock that runs while any work does. Pieces of work that overlap count once."""

import time


class BusyClock:
    def __init__(self) -> None:
        self.running = 0
        self._counted = 0.0
        self._since = 0.0

    @property
    def seconds(self) -> float:
        return self._counted + (time.monotonic() - self._since if self.running else 0)

    def begin(self) -> None:
        if not self.running:
            self._since = time.monotonic()
        self.running += 1

    def end(self) -> None:
        if self.running == 1:
            self._counted = self.seconds
        self.running -= 1
