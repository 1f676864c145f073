"""The names and shapes of a model's tensors, and whether new weights fit them. No I/O."""

import re

Shapes = dict[str, list[int]]

# In a model's files, but not loaded with its language model.
_NOT_FOR_TEXT = re.compile(r"(^|\.)(visual|vision_tower|multi_modal_projector|mtp)\.|rotary_emb\.inv_freq$")


def check_shapes(found: Shapes, expected: Shapes, tied_embeddings: bool, source: str) -> None:
    optional = {name for name in {*found, *expected} if tied_embeddings and name.endswith("lm_head.weight")}
    optional |= {name for name in expected.keys() - found.keys() if _NOT_FOR_TEXT.search(name)}
    for name in sorted({*found, *expected} - optional):
        if name not in found:
            raise ValueError(f"{name} is missing in {source}")
        if found[name] != expected.get(name):
            wanted = expected.get(name, "no such tensor")
            raise ValueError(f"{name} is {found[name]} in {source}, but the model has {wanted}")
