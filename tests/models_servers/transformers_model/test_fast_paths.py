"""The engine's GPU code, as far as a CPU can run it."""

import pytest

from tests.support import without_a_gpu
from tests.support.backends import ARCHITECTURES, random_model
from tests.support.embedded import ADAPTER, adapted, assert_exact, finish, ids_of, scheduler_of, submit
from tests.support.without_a_gpu import in_own_process

pytestmark = [pytest.mark.kernels, pytest.mark.timeout(900)]


def test_the_kernels_agree_with_the_plain_path_under_tritons_interpreter():
    in_own_process(without_a_gpu.kernels_agree_with_the_plain_path, TRITON_INTERPRET="1")


def test_a_prepared_step_outlives_new_requests_and_a_cache_that_moves():
    in_own_process(without_a_gpu.an_engine_on_the_kernels_is_exact_while_its_cache_moves, TRITON_INTERPRET="1")


def test_the_kernels_compile_for_sm_80_sm_90_and_gfx942():
    in_own_process(without_a_gpu.kernels_compile, TRITON_INTERPRET="0")


def test_a_kernel_that_differs_is_not_used(monkeypatch, caplog):
    from models_servers.transformers_model.engine import fast_paths, kernels
    from models_servers.transformers_model.engine.attention import PlainAttention

    class OneTokenOff(PlainAttention):
        def __call__(self, *arguments):
            output = super().__call__(*arguments)
            output[-1] *= 1.1
            return output

    monkeypatch.setattr(kernels, "KernelAttention", OneTokenOff)
    runner = scheduler_of(random_model()).runner
    fast_paths.try_kernel(runner)
    assert runner.attention is PlainAttention
    assert "does without its kernel" in caplog.text and "its results differ" in caplog.text


def test_compiled_layers_are_exact_and_no_request_compiles_them_again():
    import torch

    from models_servers.transformers_model.engine import fast_paths
    from models_servers.transformers_model.engine.adapter import Adapters

    kind = ARCHITECTURES["gemma3"]
    model, (plain, tensors) = random_model(*kind), adapted(*kind)
    Adapters(model).set(tensors, ADAPTER)
    with torch.inference_mode():
        scheduler, uncompiled = scheduler_of(model, looks_ahead=True), scheduler_of(plain)
        fast_paths.try_compiling_and_graphs(scheduler.runner, compiles=True)
        fast_paths.try_compiled_sampler(scheduler._sampler, 50, model.device, model.dtype)
        assert scheduler.runner.is_compiled and scheduler._sampler.is_compiled
        with torch.compiler.set_stance("fail_on_recompile"):
            pairs = [[submit(each, range(3, 3 + n), n, n) for each in (scheduler, uncompiled)] for n in (1, 5, 32, 40)]
            finish(scheduler), finish(uncompiled)
    for request, expected in pairs:
        assert_exact(plain, request)
        assert ids_of(request) == ids_of(expected)
