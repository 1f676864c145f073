"""What is refused before anything loads, and where a trainer's values come from."""

import pytest

from ng_core.config.load import load_config
from ng_core.config.schema import ServerConfig
from tests.support.training import start_training, write_task
from trainer_server.config import TrainerConfig

RECIPE = "+config_paths=[configs/train_quickstart.yaml]"


def trainer_of(*arguments):
    config = load_config(arguments)
    assert config.problems == []
    return config.servers["trainer"].valid


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+trainer.group_size=1", "group_size: must be at least 2, because grpo compares"),
        ("+trainer.sources.who_is_where_agent.group_size=1", "who_is_where_agent.group_size: must be at least 2"),
        ("+trainer.max_prompt_tokens=64 +trainer.max_sequence_tokens=64", "must be below max_sequence_tokens (64)"),
        ("+trainer.max_prompt_tokens=64 +policy_model.max_model_len=32", "below policy_model.max_model_len"),
        ("+policy_model.responses_api_models.openai_model.model_name=m", "'policy_model' gives no token ids"),
        ("+policy_model.responses_api_models.vllm_model={model:m,base_url:'http://localhost:1'}", "gives no token ids"),
        ("+trainer.responses_create_params.top_k=1000", "top_k can be at most 256"),
        ("+trainer.teacher=policy_model", "another model server than the policy's"),
        ("+other.responses_api_models.mock_model={} +trainer.teacher=other", "does not work on token ids"),
        ("+trainer.reward_coefficient=0", "teacher: is needed"),
        ("+trainer.batch_size=4", "applies only with `loss: sft`"),
        ("+trainer.critic.gae_lambda=0.9", "applies only with `advantage: gae`"),
        ("+trainer.overlong_penalty={max_tokens:4,buffer_tokens:5}", "can't be more than max_tokens"),
        ("+responses_create_params.temperature=0", "nothing is sampled"),
        ("+trainer.mini_batches=17", "can't be more than groups_per_step"),
        ("+trainer.advantage=gpro", "did you mean 'grpo'?"),
        ("+trainer.loss=mine.py:f", "'mine.py' is not in the working folder"),
        ("+trainer.sources.nobody={}", "there is no server 'nobody'"),
        ("+trainer.sources.a.agnet=b", "did you mean 'agent'?"),
        ("~who_is_where_agent.resources_server", "has no resources_server"),
        ("+other.responses_api_models.mock_model={} +who_is_where_agent.model_server=other", "not from the policy"),
        ("+trainer.training_backend=megatron", "write `backend: megatron`"),
        ("+trainer.weight_sync=broadcast", "only sglang_model takes weights by broadcast"),
        ("+trainer.ranks=2 +trainer.device=cuda:1", "each rank takes its own GPU"),
        ("+trainer.replicas=2", "replicas must be 1"),
    ],
)
def test_impossible_settings(project, arguments, message):
    [error] = load_config([RECIPE, *arguments.split()]).errors
    assert message in str(error)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+max_steps=1", "must name the chats"),
        ("+train_fpath=a.jsonl +trainer.kl_coefficient=0.1", "is about learning from rollouts"),
        ("+train_fpath=a.jsonl +trainer.groups_per_step=4", "is about learning from rollouts"),
    ],
)
def test_impossible_supervised_settings(project, arguments, message):
    [error] = load_config(["+config_paths=[configs/train_sft.yaml]", *arguments.split()]).errors
    assert message in str(error)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("dapo", {"clip_high": 0.28, "average": "token", "mask_cut_replies": False}),
        ("dr_grpo", {"advantage": "grpo_no_std", "average": "constant"}),
        ("gspo", {"clip_low": 3e-4, "clip_high": 4e-4, "average": "sequence"}),
    ],
)
def test_the_papers_recipes_go_on_top_of_a_config(project, recipe, expected):
    trainer = trainer_of(f"+config_paths=[configs/train_math.yaml,configs/algorithms/{recipe}.yaml]")
    assert trainer.model_dump(include=set(expected)) == expected


def test_a_group_of_one_is_fine_where_nothing_compares(project):
    assert trainer_of(RECIPE, "+trainer.group_size=1", "+trainer.advantage=raw").group_size == 1


def test_the_stronger_layer_wins_between_a_setting_and_the_trainers_field(project):
    assert trainer_of(RECIPE, "+max_steps=3").max_steps == 3
    project.write("mine.yaml", {"config_paths": ["configs/train_quickstart.yaml"], "max_steps": 7})
    assert trainer_of("+config_paths=[mine.yaml]").max_steps == 7
    assert trainer_of("+config_paths=[mine.yaml]", "+trainer.max_steps=5").max_steps == 5


def test_the_run_folder(project):
    assert str(trainer_of(RECIPE, "+trial_name=b").folder) == "results/quickstart/b"
    assert str(trainer_of(RECIPE, "+trial_name=b", "+output_dir=here").folder) == "here"


def test_one_more_file_trains_with_every_agent_and_a_source_overrides_the_trainer(project):
    files = "+config_paths=[configs/staging.yaml,configs/train.yaml]"
    assert list(trainer_of(files).sources) == ["math_agent", "weather_agent", "counter_agent"]
    assert list(trainer_of(files, "+agent_name=math_agent").sources) == ["math_agent"]
    own = "+trainer.sources={math_agent:{},hot:{agent:math_agent,group_size:2,responses_create_params:{temperature:2}}}"
    trainer = trainer_of(files, own, "+trainer.group_size=4", "+responses_create_params.max_output_tokens=9")
    assert [(trainer.source(name).group_size, trainer.source(name).sampling) for name in trainer.sources] == [
        (4, {"temperature": 1, "max_output_tokens": 9}),
        (2, {"temperature": 2, "max_output_tokens": 9}),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "mine.jsonl: no such file"),
        ([{"responses_create_params": {"input": "a", "top_k": 999}}], "mine.jsonl, line 1: top_k can be at most"),
        ([{"prompt": "a"}, {"prompt": ""}], "1 of 2 rows can't be read (max_failure_rate); line 2"),
    ],
)
def test_a_dataset_that_can_not_be_trained_on(project, rows, message):
    write_task(project, "never-loaded")
    if rows:
        project.write("mine.jsonl", rows)
    assert message in start_training(project, "+train_fpath=mine.jsonl").ends_with(2).stderr


def test_files_of_another_program_in_the_run_folder_are_not_touched(project):
    write_task(project, "never-loaded")
    theirs = project.write("run/metrics.jsonl", "theirs")
    project.write("run/run.json", '{"note": "theirs too"}')
    assert "run/run.json exists, and no run's record" in start_training(project).ends_with(2).stderr
    assert theirs.read_text() == "theirs"


def test_a_config_with_a_trainer_still_evaluates_greedily(project):
    arguments = ["+config_paths=[configs/train_math.yaml]", "+responses_create_params.temperature=0"]
    assert load_config(arguments).problems
    assert not load_config(arguments, may_attach=True).problems


def test_the_parts_of_the_config_describe_their_fields_and_all_count_for_the_fingerprint():
    parts = set(TrainerConfig.model_fields) - set(ServerConfig.model_fields)
    assert parts <= TrainerConfig.own_fields()
    assert [name for name in parts if not TrainerConfig.model_fields[name].description] == []
