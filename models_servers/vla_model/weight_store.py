"""A push to a vision-language-action model holds only the tensors that its run trains."""

from models_servers.tokens.weight_store import WeightStore
from ng_core.modeling.weights import Shapes
from ng_core.protocol.weights import Push


class TrainedWeightStore(WeightStore):
    def check_shapes(self, push: Push, found: Shapes, source: str) -> None:
        """The sampler checks them as it loads, because they depend on the adapter that comes with them."""
