"""The recipe for eight GPUs, scaled down by overrides to a tiny Qwen and real SGLang on the CPU."""

import contextlib
import json

import psutil
import pytest

from ng_core.config.load import load_config
from tests.support.backends import save_random_model
from tests.support.models import SMOL, Reference, engine_fields
from tests.support.project import REPOSITORY, alive, wait_for
from tests.support.sandboxes import require
from tests.support.training import lines, step_rows

RECIPE = "+config_paths=[configs/train_qwen_8gpu.yaml]"
STEPS = 3


def test_as_shipped(project):
    servers = load_config([RECIPE, "+policy_model.engine_python=python", "+math_fpath=hf://some/maths"]).servers
    trainer, sampler = servers["trainer"].valid, servers["policy_model"].valid
    assert (trainer.ranks, sampler.engines, trainer.collocated) == (4, 4, False)
    assert not sampler.takes_turns
    assert [trainer.source(name).train_fpath for name in trainer.sources] == ["hf://some/maths", None]


def start_scaled_down(project, *more, lora_rank=None):
    require("bubblewrap")
    shape = {"vocab_size": 49152, "hidden_size": 64, "head_dim": 32, "attention_dropout": 0, "eos_token_id": 2}
    model = save_random_model(project.folder / "qwen", SMOL, "qwen3", shape)
    sampler = engine_fields("sglang", lora_rank) | {"max_new_tokens": 6}
    # A random model earns no reward, so it is the entropy term that moves its weights.
    trainer = {"entropy_coefficient": 1, "learning_rate": 0.01, "warmup_steps": 0, "max_staleness": 0}
    trainer |= {"ranks": 2, "device": "cpu", "groups_per_step": 4, "group_size": 2, "micro_batch_tokens": 128}
    offline = {"network_build": False, "network_tests": False}
    blocks = {"policy_model": sampler, "trainer": trainer, "terminal_bench": offline}
    blocks["sandbox"] = {"provider": "bubblewrap"}
    blocks["cluster"] = {"n_gpus_per_node": 0, "component_placement": {"trainer": "0", "policy_model": "0"}}
    overrides = [f"+{key}.{name}={json.dumps(v)}" for key, block in blocks.items() for name, v in block.items()]
    overrides += [f"+model_name={model}", f"+max_steps={STEPS}", "+output_dir=run"]
    overrides.append(f"+math_fpath={REPOSITORY}/resources_servers/library_judge_math/data/example.jsonl")
    overrides.append(f"+terminal_fpath={REPOSITORY}/resources_servers/terminal_bench/data/tasks")
    return project.start("ng_train", RECIPE, *overrides, *more)


def assert_trained(project):
    import transformers

    rows = step_rows(project)
    assert [(row["math_agent/scored"], row["terminal_agent/scored"]) for row in rows] == [(6, 2)] * STEPS
    assert [row["logprob_abs_diff"] < 1e-3 for row in rows] == [True] * STEPS
    # The check means something: the first weights are far from those that sampled the last step.
    [trajectory] = lines(project.folder / f"run/episodes/step_{STEPS}.jsonl")[0]["episode"]["trajectories"]
    [sequence] = trajectory["payload"]["sequences"]
    start = sequence["turns"][0]["start"]
    assert set(sequence["versions"][start:]) == {STEPS - 1}
    first = Reference(project.folder / "qwen").logprobs(sequence["ids"][:start], sequence["ids"][start:], 1)
    assert first != pytest.approx(sequence["logprobs"][start:], abs=0.02)
    final = transformers.AutoModelForCausalLM.from_pretrained(project.folder / "run/final", output_loading_info=True)
    assert (type(final[0]).__name__, any(final[1].values())) == ("Qwen3ForCausalLM", False)


@pytest.mark.sglang
@pytest.mark.timeout(900)
def test_two_ranks_broadcast_to_sglang(project):
    training = start_scaled_down(project).ends_with(0, seconds=800)
    assert_trained(project)
    assert "Update engine weights online from disk" not in training.output


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("lora", [True, False])
def test_collocated_with_two_engines_of_which_one_is_killed(project, lora):
    def engines():
        found = []
        for process in training.descendants():
            with contextlib.suppress(psutil.Error):
                found += [process] if "sglang.launch_server" in process.cmdline() else []
        return found

    more = ["+trainer.lora=true" if lora else "+trainer.weight_sync=auto", "+trainer.collocated=true"]
    training = start_scaled_down(project, *more, "+policy_model.engines=2", lora_rank=16 if lora else None)
    wait_for(lambda: step_rows(project) or training.process.poll() is not None, 800)
    [victim, _], everything = engines(), training.descendants()
    victim.kill()
    training.ends_with(0, seconds=900)
    assert_trained(project)
    assert "Update engine weights online from disk" not in training.output
    assert ("LoRA adapter loading completes" if lora else "through shared memory") in training.output
    assert (project.folder / "run/final/adapter/adapter_model.safetensors").exists() == lora
    wait_for(lambda: not alive(everything))
