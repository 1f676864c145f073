"""The checks of GPU code that need a process of their own, because Triton reads its mode once, when it is imported."""

import os
import subprocess
import sys

from tests.support.project import REPOSITORY


def in_own_process(function, **variables):
    code = f"from {__name__} import {function.__name__} as check; check()"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=REPOSITORY, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]


def attention_shapes():
    """Each with a type. Those of Qwen3, Gemma 2, Qwen2.5-7B, Phi-3 and a model with one key head, with fewer heads."""
    import torch

    from ng_core.modeling.attention import AttentionShape

    return [
        (AttentionShape(4, 2, 128, 128, 128**-0.5, 0, 0), torch.bfloat16),
        (AttentionShape(2, 1, 256, 256, 0.1, 40, 2.0), torch.bfloat16),
        (AttentionShape(7, 1, 128, 128, 0.1, 0, 0), torch.float16),
        (AttentionShape(2, 2, 96, 96, 0.1, 70, 0), torch.float32),
        (AttentionShape(32, 1, 64, 64, 0.1, 0, 0), torch.float16),
    ]


def kernels_agree_with_the_plain_path():
    import torch

    from models_servers.transformers_model.engine.fast_paths import compare_attention
    from models_servers.transformers_model.engine.kernels import KernelAttention

    for shape, dtype in attention_shapes():
        # The interpreter computes with numpy, which has no bfloat16.
        compare_attention(
            KernelAttention, shape, torch.device("cpu"), torch.float32 if dtype == torch.bfloat16 else dtype
        )


def an_engine_on_the_kernels_is_exact_while_its_cache_moves():
    """Here no step can be captured, but each size is prepared once and then only given new inputs, as a graph is."""
    import torch

    from models_servers.transformers_model.engine import fast_paths, kernels, kv_store, page_pool
    from models_servers.transformers_model.engine.graphs import DecodeGraphs
    from tests.support.backends import ARCHITECTURES, random_model
    from tests.support.embedded import assert_exact, finish, scheduler_of, submit

    def refuse(self, forward):
        raise RuntimeError("there is no GPU")

    DecodeGraphs._capture = refuse
    torch.set_grad_enabled(False)
    kernels._ENOUGH_PROGRAMS, kv_store._FIRST_WIDTH, page_pool._FIRST_PAGES = 32, 16, 16
    scheduler = scheduler_of(random_model(*ARCHITECTURES["gemma2"]), rows=3, looks_ahead=True)
    runner = scheduler.runner
    fast_paths.try_kernel(runner)
    assert runner.attention is kernels.KernelAttention
    runner.graphs = DecodeGraphs(runner.prepare_decoding)
    requests = [submit(scheduler, range(3, 15), 10, seed) for seed in range(3)]
    for _ in range(8):
        scheduler.advance()
    scheduler.interrupt(free=True)
    finish(scheduler)
    assert (runner.graphs.uncaptured, runner.store.table.shape[1]) == ({8}, 32)
    for request in requests:
        assert_exact(random_model(*ARCHITECTURES["gemma2"]), request)


def kernels_compile():
    import triton
    from triton.backends.compiler import GPUTarget

    from models_servers.transformers_model.engine import kernels

    def build(kernel, types, constants, target):
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(at,): [["tt.divisibility", 16]] for at, type in enumerate(types) if type.startswith("*")}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        return triton.compile(source, target, kernels.LAUNCH_OPTIONS)

    # Each with the shared memory that a program may have. That of sm_80 is the least of its generation's cards.
    targets = {("cuda", 80, 32): 99 * 1024, ("cuda", 90, 32): 227 * 1024, ("hip", "gfx942", 64): 64 * 1024}
    for target, shared_memory in targets.items():
        for shape, dtype in attention_shapes()[:4]:
            data = {"bfloat16": "*bf16", "float16": "*fp16", "float32": "*fp32"}[str(dtype).removeprefix("torch.")]
            sizes = {"SIZE": (size := shape.kv_heads * shape.key_channels), "PADDED_SIZE": triton.next_power_of_2(size)}
            build(kernels.write_pages, [data, data, "*i64", "*i64"], sizes, GPUTarget(*target))
            for is_prefill in (False, True):
                types = [data, data, "*fp32", *["*i64"] * 5, "fp32", "i32"]
                constants = kernels.attention_constants(shape, dtype.itemsize, is_prefill)
                built = build(kernels.attend_to_pages, types, constants, GPUTarget(*target))
                assert built.metadata.shared <= shared_memory, (target, shape, built.metadata.shared)
                assert built.asm["cubin" if target[0] == "cuda" else "hsaco"]
                if target[0] == "cuda":
                    # Pages are fetched 16 bytes at a time, while the last tile is still being multiplied.
                    assert "cp.async.cg" in built.asm["ptx"], (target, shape)
