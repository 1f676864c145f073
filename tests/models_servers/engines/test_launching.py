"""Several engines for one sampler."""

import pytest

from models_servers.sglang_model.app import SGLang, SGLangConfig
from models_servers.tokens.engine_process import device_slices
from models_servers.vllm_model.app import Vllm, VllmConfig
from ng_core.protocol.errors import UsageError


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
