"""The command lines of the engines that we launch."""

import json
import os
import subprocess

import pytest

from models_servers.sglang_model.app import SGLang, SGLangConfig
from models_servers.tokens.engine_process import device_slices
from models_servers.tokens.served_lora import PROJECTIONS, AdapterShape, Lora
from models_servers.vllm_model.app import Vllm, VllmConfig
from models_servers.vllm_model.setups import setup_from_flags
from ng_core.config.fingerprint import server_fingerprint
from ng_core.config.load import load_config
from ng_core.protocol.errors import UsageError
from tests.support.models import engine_fields

ADAPTER = AdapterShape(12, frozenset({PROJECTIONS}))
RECIPE = ["+config_paths=[configs/train_qwen_8gpu.yaml]", "+policy_model.engine_python=python"]
SAME_GPUS = "+cluster.component_placement.policy_model=0-3"


@pytest.mark.parametrize(
    ("visible", "engines", "size", "expected"),
    [
        ("4,5,6,7", 2, 2, ["4,5", "6,7"]),
        ("GPU-a,GPU-b,GPU-c", 2, 1, ["GPU-a", "GPU-b"]),
        (None, 2, 2, ["0,1", "2,3"]),
        ("4,5", 1, 1, [None]),
        ("", 2, 1, [None, None]),
    ],
)
def test_each_engine_gets_its_own_devices(visible, engines, size, expected):
    assert [added.get("CUDA_VISIBLE_DEVICES") for added in device_slices(visible, engines, size)] == expected


def test_too_few_devices():
    with pytest.raises(UsageError, match="need 4 GPUs, but CUDA_VISIBLE_DEVICES is 0,1,2"):
        device_slices("0,1,2", 2, 2)


@pytest.mark.parametrize(
    ("engine", "config", "flag"), [(SGLang, SGLangConfig, "--tp-size"), (Vllm, VllmConfig, "--tensor-parallel-size")]
)
def test_tp_size_is_set_in_one_place(engine, config, flag):
    assert f"{flag} 2" in " ".join(engine.command(config(model_name="m", launch=True, tp_size=2), 1)[0])
    with pytest.raises(ValueError, match="with tp_size, not in engine_args"):
        config(model_name="m", launch=True, engines=2, engine_args=[flag, 2])
    with pytest.raises(ValueError, match="need `launch: true`"):
        config(model_name="m", base_url="http://localhost:1", engines=2)


def policy_of(*overrides, **options):
    config = load_config([*RECIPE, *overrides], **options)
    assert not [problem for problem in config.problems if not problem.warning]
    spec = config.servers["policy_model"]
    return spec.valid, server_fingerprint(spec, config)


def test_a_policy_learns_how_it_is_trained_and_its_fingerprint_stays(project):
    apart, fingerprint = policy_of()
    assert (apart.takes_turns, apart.lora) == (False, None)
    together, same = policy_of(SAME_GPUS, "+trainer.lora={rank:8,target_modules:[o_proj]}")
    assert (together.takes_turns, together.lora) == (True, Lora(rank=8, target_modules=["o_proj"]))
    assert same == fingerprint
    assert policy_of("+trainer.lora=true", "+policy_model.merge_adapters=true")[0].lora is None
    assert policy_of(SAME_GPUS, may_attach=True)[0].training is None


@pytest.mark.parametrize(
    ("host", "weight_sync", "merges"),
    [("gpu1", "broadcast", True), ("gpu1", "auto", False), ("127.0.0.1", "broadcast", False)],
)
def test_an_adapter_is_merged_for_a_broadcast_to_another_machine(host, weight_sync, merges):
    trainer = {"lora": {"rank": 4, "alpha": 8, "target_modules": "all-linear"}, "weight_sync": weight_sync}
    fields = SGLangConfig(model_name="m", base_url=f"http://{host}:1").when_trained_by(trainer)
    assert (fields["training"]["lora"] is None) == merges


@pytest.mark.parametrize(("engine", "config"), [(SGLang, SGLangConfig), (Vllm, VllmConfig)])
def test_an_engine_can_sleep_only_on_a_gpu_that_a_trainer_may_share(engine, config):
    def sleeps(on_gpu=True, **fields):
        return engine.sleep_flag in engine.command(config(model_name="m", launch=True, **fields), 1, on_gpu=on_gpu)[0]

    assert sleeps(training={})
    assert not sleeps()
    assert not sleeps(training={"takes_turns": False})
    assert not sleeps(training={}, on_gpu=False)
    assert not sleeps(training={}, engine_env={"CUDA_VISIBLE_DEVICES": ""})


def test_the_users_flags_decide_what_a_launched_vllm_can_do():
    def setup(*engine_args):
        config = VllmConfig(model_name="m", launch=True, training={}, engine_args=list(engine_args))
        return setup_from_flags(Vllm.command(config, 1, adapter=ADAPTER)[0], on_gpu=True)

    assert (setup().frees_memory, setup().lora.covers(ADAPTER)) == (True, True)
    assert not setup("--no-enable-sleep-mode").frees_memory
    assert not setup("--max_lora_rank=8").lora.covers(ADAPTER)
    assert not setup("--lora-target-modules", "qkv_proj", "o_proj").lora.covers(ADAPTER)
    assert setup("--dtype", "float32").lora is None
    assert list(setup("-tp", "2", "--data-parallel-size=2").gpu_indexes) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("targets", "extra", "by_sglang", "by_vllm"),
    [
        ("all-linear", None, True, True),
        (["q_proj", "v_proj"], "model.layers.0.mlp.experts.0.up_proj", True, True),
        ("all-linear", "model.layers.0.mlp.experts.0.up_proj", False, False),
        ("all-linear", "model.layers.0.linear_attn.in_proj", False, False),
        (["k_proj"], None, False, True),
        (["up_proj"], None, False, True),
        (["q_proj", "layers.0.self_attn.v_proj"], None, False, True),
        (["lm_head"], None, False, False),
        (["misspelt"], None, False, False),
    ],
)
def test_an_adapter_is_served_only_if_all_of_it_would_be_applied(targets, extra, by_sglang, by_vllm):
    parts = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]
    layers = ["model.embed_tokens", "lm_head", *(f"model.layers.{at}.{part}" for at in (0, 1) for part in parts)]
    shapes = {f"{layer}.weight": [8, 8] for layer in filter(None, [*layers, extra])} | {"model.norm.weight": [8]}
    adapter = AdapterShape.of_training(Lora(rank=4, target_modules=targets), shapes)
    assert [bool(adapter and engine.can_apply(adapter)) for engine in (SGLang, Vllm)] == [by_sglang, by_vllm]


PARSE = """
import argparse, json, sys
if sys.argv[2].startswith("sglang"):
    from sglang.srt.server_args import ServerArgs
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
else:
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
print(json.dumps(vars(parser.parse_args(sys.argv[3:])), default=str))
"""


def parsed_by(name, engine, config):
    """A command line for a GPU, as the real engine's own parser reads it."""
    fields = engine_fields(name)
    arguments, _ = engine.command(config, 1, adapter=ADAPTER)
    command, environment = [fields["engine_python"], "-c", PARSE, *arguments], os.environ | fields["engine_env"]
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])


@pytest.mark.sglang
@pytest.mark.timeout(300)
def test_sglang_reads_our_flags_and_then_the_users(project):
    more = ["+policy_model.attention_backend=triton", "+policy_model.engine_args=[--max-loras-per-batch,3]"]
    config, _ = policy_of(SAME_GPUS, "+policy_model.revision=main", *more)
    expected = {"attention_backend": "triton", "enable_memory_saver": True, "enable_weights_cpu_backup": True}
    expected |= {"enable_lora": True, "max_lora_rank": 12, "lora_target_modules": sorted(PROJECTIONS)}
    expected |= {"max_loras_per_batch": 3, "tp_size": 2, "revision": "main"}
    parsed = parsed_by("sglang", SGLang, config.model_copy(update={"tp_size": 2}))
    assert {name: parsed[name] for name in expected} == expected


@pytest.mark.vllm
@pytest.mark.timeout(300)
def test_vllm_reads_our_flags_and_then_the_users():
    fields = {"training": {}, "tp_size": 2, "revision": "main", "engine_args": ["--logprobs-mode", "raw_logprobs"]}
    expected = {"enable_sleep_mode": True, "enable_lora": True, "max_lora_rank": 16, "revision": "main"}
    expected |= {"enable_prompt_tokens_details": True, "tensor_parallel_size": 2, "logprobs_mode": "raw_logprobs"}
    parsed = parsed_by("vllm", Vllm, VllmConfig(model_name="m", launch=True, **fields))
    assert {name: parsed[name] for name in expected} == expected
