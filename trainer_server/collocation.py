"""Whether the trainer and its sampler share a GPU, and so take turns."""

import logging
from dataclasses import dataclass

from ng_core.modeling.devices import choose_device, gpu_uuid
from ng_core.protocol.weights import Abilities
from trainer_server.config import TrainerConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collocation:
    takes_turns: bool = False
    # Whether the sampler's only GPU is the one that the trainer exports from, which is its first.
    shares_first_gpu: bool = False
    # Whether the sampler needs all of the memory in its turn, so that even a small model must go to the host.
    needs_all_memory: bool = True

    @classmethod
    def of(cls, config: TrainerConfig, sampler: Abilities) -> "Collocation":
        ours = _gpus_of(config) if sampler.gpus else []
        takes_turns = config.collocated is True
        if config.collocated == "auto" and set(ours) & set(sampler.gpus):
            # Users wait for a policy that learns from their feedback, so it sleeps only if it has to.
            takes_turns = sampler.can_sleep and not (config.feedback and sampler.fits_free_memory)
            if takes_turns:
                logger.info("the trainer and %s share a GPU, so they take turns", config.model_server.name)
            else:
                logger.info("the trainer and %s share a GPU, and must fit side by side", config.model_server.name)
        return cls(takes_turns, bool(ours) and sampler.gpus == ours[:1], not sampler.fits_free_memory)


def _gpus_of(config: TrainerConfig) -> list[str]:
    """The UUIDs of the GPUs that the trainer uses on this node."""
    import torch

    device = torch.device(choose_device(config.device, "auto")[0])
    if device.type != "cuda":
        return []
    first = device.index or 0
    indexes = range(first, min(first + config.ranks, torch.cuda.device_count()))
    return [gpu_uuid(torch.device("cuda", index)) for index in indexes]
