"""What Megatron can't do is refused before anything is loaded."""

import pytest

from ng_core.config.load import load_config
from ng_core.protocol.errors import UsageError
from trainer_server.backends.megatron.architecture import Architecture
from trainer_server.backends.megatron.config import MegatronLayout

RECIPE = "+config_paths=[configs/train_megatron.yaml]"


def test_the_recipe_fills_its_layout(project):
    config = load_config([RECIPE])
    assert config.errors == []
    trainer = config.servers["trainer"].valid
    assert (trainer.ranks, trainer.nodes, trainer.megatron.rank_multiple) == (8, 2, 8)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("+trainer.megatron.pipeline_parallel=3", "needs a multiple of 24 ranks, but ranks x nodes is 16"),
        ("+trainer.megatron.tensor_paralel=1", "did you mean 'tensor_parallel'?"),
        ("+trainer.lora=true", "lora: needs `backend: torch`"),
        ("+trainer.dtype=float16", "bfloat16 or float32"),
        ("+trainer.backend=torch", "applies only with `backend: megatron`"),
    ],
)
def test_impossible_settings(project, argument, message):
    [error] = load_config([RECIPE, argument]).errors
    assert message in str(error)


@pytest.mark.parametrize(
    ("family", "settings", "layout", "message"),
    [
        ("mistral", {}, {}, "its model_type is mistral"),
        ("qwen2", {"use_sliding_window": True}, {}, "use_sliding_window"),
        ("llama", {"attention_bias": True}, {}, "attention_bias"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "rope_type is dynamic"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, {}, "mlp_only_layers"),
        ("qwen3_moe", {}, {"tensor_parallel": 8}, "8 does not divide the model's 4 key-value heads"),
        ("qwen3_moe", {}, {"expert_parallel": 3}, "3 does not divide the model's 128 experts"),
        ("qwen3", {}, {"expert_parallel": 2}, "has no experts"),
        ("qwen3", {"num_hidden_layers": 6}, {"pipeline_parallel": 4}, "leave the last of 4 stages empty"),
    ],
)
def test_models_that_it_would_compute_wrongly_or_cannot_split(family, settings, layout, message):
    import transformers

    config = transformers.AutoConfig.for_model(family, **settings)
    with pytest.raises(UsageError, match=message):
        Architecture.of(config, "m").require_fit(MegatronLayout(**layout))
