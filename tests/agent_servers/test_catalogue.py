"""The split that the catalogues' agents share."""

import pytest

from agent_servers.catalogue import CatalogueConfig, Entry, key_of, rows_of

ENTRIES = [Entry(key_of(n % 50), f"task {n}", f"prompt {n % 50}") for n in range(60)]


def split(name, entries=ENTRIES, **fields):
    return list(rows_of(entries, CatalogueConfig(model_server="model", **fields), name))


def keys(rows):
    return {row["task_key"] for row in rows}


@pytest.mark.parametrize(("fraction", "held_out"), [(0, 0), (0.001, 1), (0.14, 7), (0.2, 10), (1, 50)])
def test_the_splits_share_no_task_nor_a_copy_of_one(fraction, held_out):
    train = split("train", validation_fraction=fraction)
    validation = split("validation", validation_fraction=fraction)
    assert len(keys(validation)) == held_out
    assert not keys(train) & keys(validation)
    assert len(train) + len(validation) == len(ENTRIES)


def test_the_seed_decides_the_split_and_the_catalogues_order_does_not():
    assert split("validation") == split("validation", ENTRIES[::-1])
    assert keys(split("validation")) != keys(split("validation", seed=1))
