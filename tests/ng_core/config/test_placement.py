import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ng_core.config.cluster_settings import Placement
from ng_core.config.devices import Cluster, Impossible, Slot, parse
from ng_core.config.dump import to_yaml
from ng_core.config.fitting import Component
from ng_core.config.load import load_config
from ng_core.config.moves import Move, write_moves
from ng_core.config.placement import make_plan
from ng_core.config.splits import Split, Times
from ng_core.config.standalone import loadable_dump
from rollmesh.balancing.configs import configs_by_split
from tests.support.project import mesh

ROLES = {"actor": ["trainer"], "inference": ["trainer"], "rollout": ["model"], "reward": ["env"], "env": ["env"]}
EIGHT = Cluster(1, 8)
AUTO = {"actor": "auto", "rollout": "auto"}


def plan(placements, cluster=EIGHT, times=None, rank_multiple=1, **fields):
    counts = {"trainer": "ranks", "model": "engines", "env": "replicas"}
    components = {key: Component(kind, fields.get(key, {}), False, rank_multiple) for key, kind in counts.items()}
    entries = {name: Placement.model_validate(entry) for name, entry in placements.items()}
    return make_plan(entries, cluster, components, ROLES, times)


@pytest.mark.parametrize(
    ("text", "processes"),
    [
        ("3", [(3,)]),
        ("0-1, 4-5", [(0,), (1,), (4,), (5,)]),
        ("0-1:0-5", [(0,), (0,), (0,), (1,), (1,), (1,)]),
        ("0-3:0-1", [(0, 1), (2, 3)]),
        ("all:0", [tuple(range(8))]),
        ("0-1:0,2,3:2-3", [(0, 1), (2,), (3,), (3,)]),
    ],
)
def test_rlinfs_syntax(text, processes):
    assert [tuple(gpu for _, gpu in process) for process in parse(text, EIGHT).devices] == processes


@given(st.text("0123789-,: al", max_size=10), st.sampled_from(["trainer", "model", "env"]), st.integers(0, 4))
def test_any_text_is_refused_or_placed_inside_the_cluster(text, key, gpus):
    try:
        slots = plan({key: text}, Cluster(2, gpus)).servers[key].slots
    except Impossible as error:
        assert error.name == key
    else:
        assert slots
        assert all(
            slot.node < 2 and bool(slot.gpus) == bool(gpus) and set(slot.gpus) <= set(range(gpus)) for slot in slots
        )


@pytest.mark.parametrize(
    ("trainer", "model", "mode", "collocated"),
    [("all", "0-7", "collocated", True), ("0-3", "4-7", "disaggregated", False), ("0-5", "4-7", "hybrid", True)],
)
def test_the_mode_follows_from_the_ranks(trainer, model, mode, collocated):
    made = plan({"actor": trainer, "rollout": model})
    assert (made.mode, made.servers["trainer"].fields["collocated"]) == (mode, collocated)


def test_a_sampler_starts_devices_over_tp_size_engines():
    assert plan({"model": "2-7"}, model={"tp_size": 2}).servers["model"].fields["engines"] == 3
    assert plan({"model": "all:0-1"}).servers["model"].fields == {"engines": 2, "tp_size": 4, "replicas": 1}
    assert plan({"model": "all"}, model={"engines": 3}).servers["model"].fields["engines"] == 3


def test_a_sampler_has_a_replica_with_its_own_engines_on_each_node():
    made = plan({"model": "2-7"}, Cluster(2, 4), model={"tp_size": 2})
    slots = [Slot(0, (2, 3)), Slot(1, (0, 1, 2, 3))]
    assert made.servers["model"] == (slots, {"engines": 2, "tp_size": 2, "replicas": 2}, (1, 2))
    assert "  model: node 0 GPU 2-3, node 1 GPU 0-3 (engines 1+2, tp_size 2)" in made.lines()
    assert plan({"model": "3-7"}, Cluster(2, 4), model={"engines": 2}).servers["model"].engines == (1, 2)
    assert plan({"model": "0:0,1:1-3"}, Cluster(2, 0)).servers["model"].engines == (1, 3)


def test_ranks_count_through_the_nodes():
    servers = plan({"trainer": "2-5", "env": "3-4"}, Cluster(2, 4)).servers
    assert servers["trainer"] == ([Slot(0, (2, 3)), Slot(1, (0, 1))], {"ranks": 2, "nodes": 2}, ())
    assert servers["env"] == ([Slot(0, (3,)), Slot(1, (0,))], {"replicas": 2}, ())


def test_without_gpus_ranks_are_nodes_and_there_is_no_mode():
    made = plan({"trainer": "0-1:0-3", "model": "1"}, Cluster(2, 0), model={"engines": 2})
    assert made.servers["trainer"] == ([Slot(0, ()), Slot(1, ())], {"ranks": 2, "nodes": 2}, ())
    assert (made.servers["model"], made.mode) == (([Slot(1, ())], {"engines": 2, "replicas": 1}, (2,)), None)


def test_inference_joins_the_trainer_and_a_key_beats_a_role():
    assert plan({"actor": "0-1", "inference": "4-5"}).servers["trainer"].slots == [Slot(0, (0, 1, 4, 5))]
    assert plan({"model": "1", "rollout": "all"}).servers["model"].slots == [Slot(0, (1,))]


@pytest.mark.parametrize(
    ("placements", "fields", "reason"),
    [
        ({"trainer": "0-8"}, {}, "there is no rank 8"),
        ({"trainer": "3-1"}, {}, "can't read '3-1'"),
        ({"trainer": "0-2,2"}, {}, "rank 2 is listed twice"),
        ({"env": "0:1"}, {}, "must start at 0"),
        ({"env": "0-2:0-1"}, {}, "3 ranks can't be shared evenly among 2"),
        ({"env": "3-4:0"}, {}, "a process must be on one node"),
        ({"env": "0:0-1"}, {"env": {"replicas": 1}}, "makes replicas 2, but the server sets 1"),
        ({"trainer": "0-4"}, {}, "same number of ranks on each of its nodes, but has 4 and 1"),
        ({"trainer": "0-3:0-1"}, {}, "one process on each GPU"),
        ({"trainer": "0-1"}, {"trainer": {"ranks": 4}}, "makes ranks 2, but the server sets 4"),
        ({"trainer": "all"}, {"trainer": {"nodes": 1}}, "makes nodes 2"),
        ({"model": "all:0"}, {}, "one engine's GPUs must be on one node"),
        ({"model": "all"}, {"model": {"tp_size": 8}}, "on node 0, and one engine's GPUs must be on one node"),
        ({"model": "all"}, {"model": {"replicas": 1}}, "makes replicas 2, but the server sets 1"),
        (AUTO, {"rank_multiple": 8}, "needs a multiple of 8 ranks"),
        ({"model": "0-2"}, {"model": {"tp_size": 2}}, "3 GPUs can't be split"),
        ({"model": "0:0-1"}, {}, "GPUs of its own"),
        ({"trianer": "0"}, {}, "did you mean 'trainer'"),
        ({"trainer": "auto"}, {}, "give it to both"),
        ({"trainer": "auto", "model": "auto", "env": "0-6"}, {}, "auto needs two GPUs"),
        ({"trainer": "auto", "model": "auto"}, {"model": {"tp_size": 5}}, "auto finds no split"),
    ],
)
def test_an_impossible_plan_is_refused_with_the_reason(placements, fields, reason):
    with pytest.raises(Impossible, match=reason):
        plan(placements, Cluster(2, 4), **fields)


@pytest.mark.parametrize(
    ("times", "tp_size", "ranks", "engines"),
    [(None, 1, 4, 4), (Times(30, 10), 1, 2, 6), (Times(1, 100), 1, 7, 1), (Times(1, 100), 2, 6, 1)],
)
def test_auto_gives_more_to_the_slower_side(times, tp_size, ranks, engines):
    servers = plan({"actor": "auto", "rollout": "auto"}, times=times, model={"tp_size": tp_size}).servers
    assert (servers["trainer"].fields["ranks"], servers["model"].fields["engines"]) == (ranks, engines)


@pytest.mark.parametrize(
    ("cluster", "fields", "splits"),
    [
        (Cluster(1, 4), {}, [(1, 3), (2, 2), (3, 1)]),
        (Cluster(2, 4), {}, [(1, 7), (2, 6), (3, 5), (4, 4), (6, 2)]),
        (Cluster(2, 4), {"model": {"tp_size": 2}}, [(2, 3), (4, 2)]),
        (Cluster(2, 8), {"rank_multiple": 4}, [(4, 12), (8, 8), (12, 4)]),
        (EIGHT, {"trainer": {"ranks": 2}}, [(2, 6)]),
    ],
)
def test_the_splits_of_auto_use_each_gpu_once(cluster, fields, splits):
    made = plan(AUTO, cluster, **fields)
    assert [layout.split for layout in made.auto.layouts] == splits
    for split in splits:
        servers = made.with_split(split).servers
        used = [(slot.node, gpu) for placed in servers.values() for slot in placed.slots for gpu in slot.gpus]
        assert sorted(used) == cluster.devices(["cluster"])
        # So the trainer keeps its address.
        assert servers["trainer"].slots[0].node == 0


def loaded(project, placement, *arguments, **more):
    trainer = {"trainer_server": {"policy_trainer": {"model_server": "model"}}}
    config = mesh({"sglang_model": {"model_name": "m", "launch": True}}, trainer=trainer) | more
    project.write("mesh.yaml", config | {"cluster": {"n_gpus_per_node": 8, "component_placement": placement}})
    return load_config(["+config_paths=[mesh.yaml]", *arguments])


def test_the_plan_fills_in_the_servers_fields(project):
    config = loaded(project, {"trainer,model": "0-3"}, "+model.tp_size=2")
    trainer, model = (config.servers[key].valid for key in ("trainer", "model"))
    assert (config.problems, trainer.ranks, trainer.collocated, model.engines) == ([], 4, True, 2)
    assert config.servers["trainer"].launch_fields()["ranks"] == 4


def test_a_stronger_layer_places_a_server_anew(project):
    config = loaded(project, {"trainer,model": "all"}, "+cluster.component_placement.model=6-7")
    assert (config.problems, config.placement.mode) == ([], "hybrid")
    assert loaded(project, {"trainer,model": "all"}, "+cluster.component_placement.trainer,model=0").placement.mode


def test_a_placement_replaces_the_numbers_of_a_weaker_layer(project):
    recipe = {"trainer_server": {"policy_trainer": {"model_server": "model", "ranks": 4}}}
    assert loaded(project, {"trainer,model": "all"}, trainer=recipe).servers["trainer"].valid.ranks == 4
    config = loaded(project, {"model": 0}, "+cluster.component_placement.actor=1-7", trainer=recipe)
    assert config.public["trainer"]["trainer_server"]["policy_trainer"]["ranks"] == 7


def test_reward_is_the_judge_where_there_is_one(project):
    judge = {"responses_api_models": {"transformers_model": {}}}
    env = {"resources_servers": {"llm_judge": {"judge_model_server": "judge"}}}
    config = loaded(project, {"actor,rollout": "0-6", "reward": 7}, judge=judge, env=env)
    assert (config.problems, set(config.placement.servers)) == ([], {"trainer", "model", "judge"})
    [warning] = loaded(project, {"actor,rollout": "all"}, judge=judge, env=env).problems
    assert "'judge' is not placed, so it sees no GPU" in str(warning)


def test_auto_reads_the_times_of_the_checking_run(project):
    config = loaded(project, "auto", "+output_dir=run")
    assert (config.problems, config.servers["trainer"].valid.ranks) == ([], 4)
    project.write("run/check/metrics.jsonl", json.dumps({"sample_seconds": 9, "update_seconds": 3}))
    config = loaded(project, "auto", "+output_dir=run")
    assert (config.problems, config.servers["trainer"].valid.ranks) == ([], 2)


def test_auto_resumes_on_the_split_that_the_run_has_moved_to(project):
    def ranks(*arguments):
        return loaded(project, "auto", "+output_dir=run", *arguments).servers["trainer"].valid.ranks

    file = project.write("run/auto_placement.json", "[{")
    assert ranks() == 4
    write_moves(file.parent, [Move(step=10, source=Split(4, 4), target=Split(3, 5), outcome="untried")])
    assert (ranks(), ranks("+overwrite=true"), ranks("+cluster.n_gpus_per_node=4")) == (3, 4, 2)


def test_a_dump_of_auto_leaves_it_free_to_move(project):
    recipe = {"trainer_server": {"policy_trainer": {"model_server": "model", "ranks": 4}}}
    config = loaded(project, {}, "+cluster.component_placement=auto", trainer=recipe)
    project.write("dump.yaml", to_yaml(loadable_dump(config)))
    assert len(config.placement.auto.layouts) == 7
    assert load_config(["+config_paths=[dump.yaml]"]).placement == config.placement


def test_auto_moves_only_to_splits_that_go_with_the_other_fields(project):
    def ranks(*arguments):
        config = loaded(project, "auto", "+cluster.n_gpus_per_node=3", *arguments)
        assert config.problems == []
        configs = configs_by_split(config, config.placement, config.placement.auto)
        assert all(one.servers["model"].valid.engines == split.engines for split, one in configs.items())
        return [one.servers["trainer"].launch_fields()["ranks"] for one in configs.values()]

    assert (ranks(), ranks("+trainer.device=cuda:0")) == ([1, 2], [1])


@pytest.mark.parametrize(
    ("placement", "arguments", "message"),
    [
        ({"trainer,model": "all", "model": 0}, [], "'model' is placed twice"),
        ({}, ["+model.replicas=2"], "would each launch engines on the same GPUs"),
        ({"trainer": 0, "model": 8}, ["+cluster.n_nodes=2", "+trainer.weight_sync=memory"], "can't reach it"),
        ("all", [], "must be `auto`, or map servers"),
        (
            {"trainer,model": "0-2"},
            ["+model.tp_size=2"],
            "component_placement.trainer,model: model: 3 GPUs",
        ),
        ({"model": 0}, ["+model.launch=false", "+model.base_url=http://127.0.0.1:1"], "runs elsewhere"),
    ],
)
def test_a_bad_placement_is_a_config_error(project, placement, arguments, message):
    assert [message in str(error) for error in loaded(project, placement, *arguments).errors] == [True]
