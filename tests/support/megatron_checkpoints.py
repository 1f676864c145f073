"""Run on four ranks: Megatron itself loads each converted checkpoint, scores some ids, and saves it again.

The model is Megatron's stock one, with its own attention, positions and head. None of the back end's is in it.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from trainer_server.backends.megatron.library import (
    GPTModel,
    TransformerConfig,
    get_gpt_layer_local_spec,
    parallel_state,
    tensor_parallel,
)

IDS = [3, 9, 4, 17, 5, 30, 6, 2]


def stock_model(theirs, tensor, experts):
    moe = {
        "num_moe_experts": theirs.get("num_experts") or theirs.get("num_local_experts"),
        "moe_router_topk": theirs.get("num_experts_per_tok"),
        "moe_ffn_hidden_size": theirs.get("moe_intermediate_size"),
        "moe_token_dispatcher_type": "alltoall",
    }
    config = TransformerConfig(
        num_layers=theirs["num_hidden_layers"],
        hidden_size=theirs["hidden_size"],
        ffn_hidden_size=theirs["intermediate_size"],
        num_attention_heads=theirs["num_attention_heads"],
        num_query_groups=theirs["num_key_value_heads"],
        kv_channels=theirs["head_dim"],
        normalization="RMSNorm",
        layernorm_epsilon=theirs["rms_norm_eps"],
        qk_layernorm=theirs["model_type"] != "qwen2",
        add_qkv_bias=theirs["model_type"] == "qwen2",
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor,
        expert_model_parallel_size=experts,
        **(moe if experts > 1 else {}),
    )
    spec = get_gpt_layer_local_spec(config.num_moe_experts, False, config.qk_layernorm, normalization="RMSNorm")
    tied = theirs["tie_word_embeddings"]
    # Padded, as Megatron-LM does.
    model = GPTModel(config, spec, 64, 64, share_embeddings_and_output_weights=tied, position_embedding_type="none")
    return model.eval()


def angles(theirs):
    size = theirs["head_dim"]
    frequencies = theirs["rope_parameters"]["rope_theta"] ** (-torch.arange(0, size, 2) / size)
    return (torch.arange(len(IDS))[:, None, None, None] * frequencies).repeat(1, 1, 1, 2)


def load_score_and_save(folder, tensor, experts):
    from megatron.core import dist_checkpointing

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor, expert_model_parallel_size=experts)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    theirs = json.loads((folder / "converted/config.json").read_text())
    model = stock_model(theirs, tensor, experts)
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder / "converted/release")))
    hides = torch.ones(1, 1, len(IDS), len(IDS), dtype=torch.bool).triu(1)
    with torch.no_grad():
        states = model.decoder(model.embedding(torch.tensor([IDS]), None), hides, rotary_pos_emb=angles(theirs))
        weight = model.shared_embedding_or_output_weight() if theirs["tie_word_embeddings"] else None
        logits, _ = model.output_layer(states, weight, runtime_gather_output=True)
    (saved := folder / "saved/iter_0000012").mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(model.sharded_state_dict(), str(saved))
    if dist.get_rank() == 0:
        (folder / "saved/latest_checkpointed_iteration.txt").write_text("12")
        torch.save(logits[:, 0, : theirs["vocab_size"]], folder / "logits.pt")


if __name__ == "__main__":
    store, rank, jobs = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=4)
    for folder, tensor, experts in json.loads(jobs):
        load_score_and_save(Path(folder), tensor, experts)
    dist.barrier()
