"""Telling a dead engine from a busy one, by what it has left unanswered. No I/O.

An engine is an HTTP front end and a scheduler. The front end answers whatever the scheduler does. The scheduler answers
between two steps of the model, also while it sleeps, but not while it loads weights or builds a kernel.
"""

from dataclasses import dataclass

# With a look before the first question and one after the last, the verdict comes within a minute.
SILENT_SECONDS = 40
LOOKS = 10


@dataclass
class Silence:
    """It counts looks, not seconds, so an engine that was suspended along with this process is not blamed."""

    front_end: int = 0
    scheduler: int = 0
    # The last of the scheduler's, in which another engine has answered.
    alone: int = 0
    # Whether its work had better go to another engine. Only its own answer ends that, since the others may be busy too.
    lags: bool = False

    def note(self, *, front_end_answered: bool, scheduler_answered: bool, another_answered: bool) -> None:
        self.front_end = 0 if front_end_answered else self.front_end + 1
        self.scheduler = 0 if scheduler_answered else self.scheduler + 1
        self.alone = self.alone + 1 if another_answered and not scheduler_answered else 0
        # Where all were busy, it gets twice the time they took.
        is_behind = self.alone >= max(LOOKS, self.scheduler - self.alone)
        self.lags = is_behind or (self.lags and not scheduler_answered)

    @property
    def is_gone(self) -> bool:
        return self.front_end >= LOOKS
