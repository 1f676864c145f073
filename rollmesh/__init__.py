"""Run environments, models and trainers from Python. The names in `__all__` are public; everything else may change.

Each name is imported at its first use, because every server's process imports this package too.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ng_core.protocol.errors import MeshError, ResumableError, RunError, UsageError
    from rollmesh.api.comparing import compare
    from rollmesh.api.evaluating import evaluate
    from rollmesh.api.events import Event, RolloutProgress, ServerLog, SweepProgress, TrainingProgress
    from rollmesh.api.loading import Evaluation, Review, Sweep, TrainingRun, load
    from rollmesh.api.rehearsing import Rehearsal, rehearse
    from rollmesh.api.reviewing import audit, export, reverify
    from rollmesh.api.starting import RunningMesh, start
    from rollmesh.api.sweeping import sweep
    from rollmesh.api.training import train
    from rollmesh.collect.export import Exported

__all__ = [
    "Evaluation",
    "Event",
    "Exported",
    "MeshError",
    "Rehearsal",
    "ResumableError",
    "Review",
    "RolloutProgress",
    "RunError",
    "RunningMesh",
    "ServerLog",
    "Sweep",
    "SweepProgress",
    "TrainingProgress",
    "TrainingRun",
    "UsageError",
    "audit",
    "compare",
    "evaluate",
    "export",
    "load",
    "rehearse",
    "reverify",
    "start",
    "sweep",
    "train",
]

_NAMES_BY_MODULE = {
    "ng_core.protocol.errors": ("MeshError", "ResumableError", "RunError", "UsageError"),
    "rollmesh.api.comparing": ("compare",),
    "rollmesh.api.evaluating": ("evaluate",),
    "rollmesh.api.events": ("Event", "RolloutProgress", "ServerLog", "SweepProgress", "TrainingProgress"),
    "rollmesh.api.loading": ("Evaluation", "Review", "Sweep", "TrainingRun", "load"),
    "rollmesh.api.rehearsing": ("Rehearsal", "rehearse"),
    "rollmesh.api.reviewing": ("audit", "export", "reverify"),
    "rollmesh.api.starting": ("RunningMesh", "start"),
    "rollmesh.api.sweeping": ("sweep",),
    "rollmesh.api.training": ("train",),
    "rollmesh.collect.export": ("Exported",),
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'rollmesh' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
