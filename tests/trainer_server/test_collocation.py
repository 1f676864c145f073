"""Who takes turns, and how weights then move, given the GPUs that each side reports."""

import pytest

from ng_core.protocol.weights import Abilities
from trainer_server import collocation
from trainer_server.config import TrainerConfig
from trainer_server.weight_sync.sync import WeightSync

GPU, HOST, FILES = "through the GPU's memory", "through shared memory", "through files"
FEEDBACK = {"feedback": True}


@pytest.mark.parametrize(
    ("fields", "sampler", "takes_turns", "ways"),
    [
        ({}, {"gpus": ["a"]}, True, [GPU, HOST, FILES]),
        ({}, {"gpus": ["b"]}, True, [HOST, FILES]),
        ({}, {"gpus": ["c"]}, False, [HOST, FILES]),
        ({}, {"gpus": ["a"], "memory_names": None}, True, [FILES]),
        ({}, {"gpus": ["a"], "memory_names": None, "can_sleep": False}, False, [FILES]),
        ({"collocated": False}, {"gpus": ["a"]}, False, [GPU, HOST, FILES]),
        ({"collocated": True, "weight_sync": "memory"}, {}, True, [HOST]),
        (FEEDBACK, {"gpus": ["a"], "fits_free_memory": True}, False, [FILES]),
        (FEEDBACK, {"gpus": ["a"]}, True, [FILES]),
    ],
)
def test_it_needs_no_setting(monkeypatch, tmp_path, fields, sampler, takes_turns, ways):
    monkeypatch.setattr(collocation, "_gpus_of", lambda config: ["a", "b"])
    config = TrainerConfig(model_server="m", sources={}, **fields)
    abilities = Abilities(**{"memory_names": "module"} | sampler)
    found, sync = collocation.Collocation.of(config, abilities), WeightSync(None, config, tmp_path)
    sync.choose_transport(None, abilities, found)
    assert (found.takes_turns, [transport.name for transport in sync._transports]) == (takes_turns, ways)
