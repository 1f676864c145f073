"""The split that the catalogues' agents share."""

import pytest

from agent_servers.catalogue import CatalogueConfig, Tasks, rows_of

TASKS = Tasks()
for n in range(60):
    TASKS.add(n, content=n % 50, name=f"task {n}", prompt=f"prompt {n % 50}")
ENTRIES = TASKS.entries


def split(name, entries=ENTRIES, **fields):
    return list(rows_of(entries, CatalogueConfig(model_server="model", **fields), name))


def prompts(rows):
    return {row["responses_create_params"]["input"][0]["content"] for row in rows}


@pytest.mark.parametrize(("fraction", "held_out"), [(0, 0), (0.001, 1), (0.14, 7), (0.2, 10), (1, 50)])
def test_the_splits_share_no_task_nor_a_copy_of_one(fraction, held_out):
    train = split("train", validation_fraction=fraction)
    validation = split("validation", validation_fraction=fraction)
    assert len(prompts(validation)) == held_out
    assert not prompts(train) & prompts(validation)
    assert sorted(TASKS.get(row["task_key"]) for row in train + validation) == list(range(60))


def test_the_seed_decides_the_split_and_the_catalogues_order_does_not():
    assert split("validation") == split("validation", ENTRIES[::-1])
    assert prompts(split("validation")) != prompts(split("validation", seed=1))
