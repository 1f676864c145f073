"""An engine in another process is judged by the model's files."""

from ng_core.modeling.source import ModelSource
from tests.support.layouts import pickled


def test_only_the_decoders_layers_past_its_count_are_left_out():
    from ng_core.modeling.published_shapes import without_extra_layers

    kept = dict.fromkeys(["model.layers.1.mlp.weight", "model.vision_tower.encoder.layers.5.mlp.weight"], (1,))
    assert without_extra_layers(kept | {"model.layers.2.eh_proj.weight": [1]}, 2) == kept


def test_bin_weights(tmp_path):
    from ng_core.modeling.published_shapes import weight_shapes

    pickled(tmp_path, 50)
    assert weight_shapes(ModelSource(str(tmp_path)))["model.embed_tokens.weight"] == [50, 32]
