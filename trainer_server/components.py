"""Which estimator, batcher and learner a config asks for. Each imports its libraries only when it is chosen."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ng_core.config.implementations import load_function
from ng_core.protocol.episode import Episode
from ng_core.protocol.weights import WeightsReport
from trainer_server.backends.base import Learner
from trainer_server.config import TrainerConfig
from trainer_server.data import batching
from trainer_server.distributed.ranks import Ranks
from trainer_server.objectives.advantages import ESTIMATORS, GAE, Estimator
from trainer_server.objectives.config import ObjectiveConfig

logger = logging.getLogger(__name__)
# Takes the episodes of each task, and gives mini-batches of the kind that the back end reads.
Batcher = Callable[[list[list[Episode]], Estimator, ObjectiveConfig], list[Any]]
# Takes what the model server says of its weights, and the checkpoint to resume.
LearnerFactory = Callable[[TrainerConfig, WeightsReport, Path | None], Learner]


def load_estimator(config: ObjectiveConfig) -> Estimator:
    # GAE starts from the returns themselves, and given replies are not compared.
    name = "raw" if config.advantage == GAE or config.is_supervised else config.advantage
    return ESTIMATORS.get(name) or load_function(name)


def load_batcher(config: ObjectiveConfig) -> Batcher:
    if not config.embodied:
        return batching.mini_batches
    from trainer_server.data import transitions

    return transitions.mini_batches


def prepare_learner(config: TrainerConfig, ranks: Ranks, trainer_url: str | None) -> LearnerFactory:
    """Do the slow part of a learner's start that needs no model server: start the ranks, or import the back end."""
    if config.nodes > 1:
        logger.info("each further node joins with: python -m trainer_server.node %s NUMBER", trainer_url or "URL")
    if config.has_ranks:
        ranks.gather()
        return ranks.load
    if config.backend == "tinker":
        from trainer_server.backends.tinker.learner import TinkerLearner

        return TinkerLearner
    from trainer_server.learner import TorchLearner, backend_class

    backend_class(config)
    return TorchLearner
