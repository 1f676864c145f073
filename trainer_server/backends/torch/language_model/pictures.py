"""The pass over a pack that has pictures."""

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ng_core.modeling.vision.families import vision_tower
from ng_core.modeling.vision.layout import Layout, Span, lay_out
from ng_core.modeling.vision.seeing import SeeingModel
from trainer_server.backends.common.packing import Pack
from trainer_server.backends.common.tree_attention import PlainTree, Tree
from trainer_server.distributed import sharding


def states_with_pictures(
    model: SeeingModel, pack: Pack, kind: type[Tree], windows: set[int], device: torch.device, checkpoints: bool
) -> torch.Tensor:
    """[token, hidden]. Each distinct picture passes through the tower once."""
    if model.family.is_bidirectional:
        layout = _layout_of(model, pack, len(pack.ids))
        # FlexAttention's mask is causal.
        tree: Tree = PlainTree(pack, windows, device, layout.lookahead)
    else:
        tree = kind(pack, windows, device)
        layout = _layout_of(model, pack, tree.ids.shape[1])
    pictures = {part.picture.digest: part.picture for part in layout.shown}
    # The plan for a GPU's memory counts only the language model's activations.
    if torch.is_grad_enabled() and (checkpoints or device.type == "cuda"):
        features = {key: checkpoint(model.encode, one, device, use_reentrant=False) for key, one in pictures.items()}
    else:
        features = {key: model.encode(one, device) for key, one in pictures.items()}
    return model.hidden_states(tree.ids, layout, features, tree=tree)


def keep_ranks_in_step(model: PreTrainedModel) -> None:
    """Have every pass back reach all of the tower, since ranks sum gradients together and not each has a picture."""
    tower = vision_tower(model)

    def through_tower(module: torch.nn.Module, inputs: object, embeddings: torch.Tensor) -> torch.Tensor:
        firsts = [value.flatten()[0] for part in tower for value in part.parameters() if value.requires_grad]
        return embeddings + 0 * sum(firsts)

    if tower and sharding.count() > 1:
        model.get_input_embeddings().register_forward_hook(through_tower)


def _layout_of(model: SeeingModel, pack: Pack, padded_length: int) -> Layout:
    ends = [*pack.branch_starts[1:], len(pack.ids)]
    spans = (
        Span(sample.ids, sample.pictures, start, pack.positions[start], end - start)
        for sample, start, end in zip(pack.branch_samples, pack.branch_starts, ends, strict=True)
    )
    return lay_out(model.family, pack.positions + [0] * (padded_length - len(pack.ids)), spans)
