"""RLinf's node groups, as RLinf's configs write them."""

import pytest

from ng_core.config.dump import to_yaml
from ng_core.config.load import load_config
from ng_core.config.standalone import loadable_dump
from tests.support.project import mesh

CLUSTER = """
    cluster:
      num_nodes: 4
      n_gpus_per_node: 8
      component_placement:
        actor:
          node_group: h100
          placement: all
        rollout:
          node_group: 4090
          placement: 1-3
        env:
          node_group: node
          placement: 3:0-1
      node_groups:
        - label: h100
          node_ranks: 2
        - label: 4090
          node_ranks: 0-1
          n_gpus_per_node: 2
          env_configs:
            - node_ranks: 1
              python_interpreter_path: /opt/python
              env_vars:
                - OMP_NUM_THREADS: 4
                - HF_TOKEN: canary-of-the-group
        - label: hosts
          node_ranks: 2,3
          ignore_hardware: true
"""
PLACED = "+cluster.component_placement"


def loaded(project, *arguments):
    trainer = {"trainer_server": {"policy_trainer": {"model_server": "model"}}}
    project.write("mesh.yaml", mesh({"sglang_model": {"model_name": "m", "launch": True}}, trainer=trainer))
    project.write("cluster.yaml", CLUSTER)
    return load_config(["+config_paths=[mesh.yaml,cluster.yaml]", *arguments])


def slots(config):
    assert config.problems == []
    return {key: list(map(str, placed.slots)) for key, placed in config.placement.servers.items()}


def test_ranks_count_within_a_group(project):
    config = loaded(project)
    assert slots(config) == {
        "trainer": ["node 2 GPU 0-7"],
        "model": ["node 0 GPU 1", "node 1 GPU 0-1"],
        "env": ["node 3", "node 3"],
    }
    plan, groups = config.placement, config.settings.cluster.node_groups
    first, second = (plan.cluster.environment_on(node, plan.labels["model"], groups) for node in (0, 1))
    assert (first, second.variables["OMP_NUM_THREADS"], second.python_interpreter_path) == (None, "4", "/opt/python")
    dump = to_yaml(loadable_dump(config))
    assert "canary" not in dump
    project.write("dump.yaml", dump)
    assert load_config(["+config_paths=[dump.yaml]"]).placement == plan


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("{node_group:[h100,4090],placement:7-8}", ["node 0 GPU 0", "node 2 GPU 7"]),
        ('{node_group:"4090, h100",placement:4}', ["node 2 GPU 0"]),
        ("{node_group:hosts,placement:1}", ["node 3"]),
        ("{node_group:cluster,placement:12}", ["node 3 GPU 0"]),
    ],
)
def test_groups_are_joined_in_order_and_may_have_no_gpus(project, entry, expected):
    assert slots(loaded(project, f"{PLACED}.agent={entry}"))["agent"] == expected


def test_auto_splits_one_group(project):
    config = loaded(project, f"{PLACED}.actor,rollout={{node_group:h100,placement:auto}}")
    assert [slots(config)[key] for key in ("trainer", "model")] == [["node 2 GPU 0-3"], ["node 2 GPU 4-7"]]
    project.write("dump.yaml", to_yaml(loadable_dump(config)))
    assert load_config(["+config_paths=[dump.yaml]"]).placement == config.placement


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (f"{PLACED}.actor.node_group=h10", "there is no node group 'h10'; did you mean 'h100'?"),
        (f"{PLACED}.rollout.placement=4", "in the node group 4090 the ranks are GPUs 0-3"),
        (f"{PLACED}.actor.node_group=h100,hosts", "are GPUs, and those of others are nodes"),
        (f"{PLACED}.actor.node_group=h100,cluster", "have a node in common"),
        (f"{PLACED}.agent.node_group=node", "agent.placement: is required"),
        (f"{PLACED}={{actor:{{placement:auto}},rollout:{{placement:auto}}}}", "the GPUs of one node_group"),
        ("+model.engine_env.CUDA_VISIBLE_DEVICES='0'", "is placed, but its engine_env sets"),
        ("+cluster.n_nodes=2", "num_nodes and n_nodes mean the same"),
        ("+cluster.num_nodes=3", "'hosts' names node 3, but the cluster (cluster.n_nodes) has only 0-2"),
        ("{label:arms,node_ranks:0,hardware:{type:Franka}}", "`hardware` asks for Franka"),
        ("{label:node,node_ranks:0}", "the label 'node' is reserved"),
        ("{label:a,node_ranks:0},{label:a,node_ranks:1}", "two groups have the label 'a'"),
        ("{label:a,node_ranks:0,n_gpus_per_node:1},{label:b,node_ranks:all,n_gpus_per_node:2}", "node 0 has another"),
        ("{label:a,node_ranks:0,env_configs:[{node_ranks:1}]}", "names node 1, but that group has only 0"),
        ("{label:a,node_ranks:0,env_configs:[{node_ranks:0},{node_ranks:all}]}", "node 0 is in two entries"),
        ("{label:a,node_ranks:0,env_configs:[{node_ranks:0,env_vars:[{A:1},{A:2}]}]}", "A is set twice"),
        ("{label:a,node_ranks:0,env_configs:[{node_ranks:0,env_vars:[{CUDA_VISIBLE_DEVICES:1}]}]}", "placement sets"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(project, argument, message):
    argument = argument if argument.startswith("+") else f"+cluster.node_groups=[{argument}]"
    [error] = loaded(project, argument).errors
    assert message in str(error)


def test_a_later_role_that_an_earlier_key_overrules_is_pointed_out(project):
    recipe = ["+config_paths=[configs/train_qwen_8gpu.yaml]", f"+train_fpath={project.write('t.jsonl', [{}])}"]
    config = load_config([*recipe, "+cluster.n_gpus_per_node=8", f"{PLACED}.actor=0-1"])
    assert any("does not move 'trainer'" in str(problem) for problem in config.problems)
