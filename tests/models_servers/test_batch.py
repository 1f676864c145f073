"""The embedded engine's caches against a plain forward pass, while rows join and leave."""

import random

import pytest


def model_of(family, **settings):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes, **heads, **settings)
    ).eval()


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {}, "SharedCache"),
        ("llama", {}, "padded as for CUDA graphs"),
        ("qwen2", {}, "SharedCache"),
        ("qwen3", {}, "SharedCache"),
        ("mistral", {"sliding_window": 16}, "SeparateRows"),
        ("gemma2", {}, "SeparateRows"),
    ],
)
def test_rows_that_join_and_leave(family, settings, expected):
    import torch

    from models_servers.transformers_model.batch import SharedCache, fastest_batch

    plain, model, rows, chance = model_of(family, **settings), model_of(family, **settings), [], random.Random(0)

    def assert_right(logits, ids):
        assert torch.allclose(logits, plain(input_ids=torch.tensor([ids])).logits[0, -1], atol=1e-3)

    with torch.inference_mode():
        batch = fastest_batch(model)
        if "padded" in expected:
            batch = SharedCache(model, graphs=True)
        else:
            assert type(batch).__name__ == expected
        waiting = [chance.choices(range(1, 50), k=chance.choice([1, 9, 125])) for _ in range(12)]
        for step in range(24):
            if step % 2 == 0:
                rows.append(waiting.pop(0))
                assert_right(batch.add(rows[-1], waiting[:3]), rows[-1])
            if step % 5 == 4:
                batch.remove(leaving := chance.randrange(len(rows)))
                rows[leaving] = rows[-1]
                rows.pop()
            rows = [[*ids, chance.randrange(1, 50)] for ids in rows]
            for logits, ids in zip(batch.step([ids[-1] for ids in rows]), rows, strict=True):
                assert_right(logits, ids)
