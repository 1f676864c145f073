"""A trained model's config means to transformers 4 and 5 what its base's did."""

import json
import math

import pytest

from tests.support.backends import random_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
# Each family's keys as transformers 4 writes them.
OLDER_KEYS = [
    ("qwen3", {"rope_theta": 1e6, "rope_scaling": None}),
    ("qwen2", {"rope_theta": 5e5, "rope_scaling": YARN}),
    ("gemma3_text", {"rope_theta": 2e6, "rope_local_base_freq": 3e4, "rope_scaling": YARN}),
    ("gpt_neox", {"rotary_emb_base": 5e4, "rotary_pct": 0.5}),
]


def saved_again(folder, family, keys, context_length=None):
    """Return the model that was loaded from a config with these keys, and its config as it is saved."""
    import torch

    from ng_core.modeling.language_model import empty_language_model
    from ng_core.modeling.source import ModelSource
    from trainer_server.backends.common.models import save_settings, stored_config, write_config

    config = random_model(family, {"pad_token_id": None}).config.to_diff_dict()
    del config["rope_parameters"]
    write_config(config | keys, folder)
    source = ModelSource(str(folder), context_length=context_length)
    model = empty_language_model(source, "float32")
    save_settings(model, stored_config(source), torch.float32, folder / "final")
    return model, json.loads((folder / "final/config.json").read_text())


@pytest.mark.parametrize(("family", "keys"), OLDER_KEYS)
def test_the_older_names_of_ropes_settings_stay(tmp_path, family, keys):
    import transformers

    model, saved = saved_again(tmp_path, family, keys)
    assert {key: saved[key] for key in keys} == keys
    assert transformers.AutoConfig.from_pretrained(tmp_path / "final").rope_parameters == model.config.rope_parameters


def test_they_have_the_factors_that_long_rope_was_trained_with(tmp_path):
    import transformers

    scaling = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4, 8, 16]}
    keys = {"rope_scaling": scaling, "max_position_embeddings": 256, "original_max_position_embeddings": 8}
    model, saved = saved_again(tmp_path, "phi3", keys, context_length=100)
    assert saved["rope_scaling"] == scaling | {"short_factor": scaling["long_factor"]}
    assert transformers.AutoConfig.from_pretrained(tmp_path / "final").rope_parameters == model.config.rope_parameters


def test_a_config_may_hold_infinity_as_those_of_mambas_hybrids_do(tmp_path):
    import transformers

    saved_again(tmp_path, "llama", {"time_step_limit": [0.0, math.inf]})
    assert transformers.AutoConfig.from_pretrained(tmp_path / "final").time_step_limit == [0.0, math.inf]
