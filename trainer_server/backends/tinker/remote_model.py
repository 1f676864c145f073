"""One adapter with its optimizer, which Tinker holds.

The SDK numbers a model's calls and repeats a call under its number, and the service runs each number once. Nothing
here repeats a call, since that would get a new number. So a gradient is never applied twice.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterable, Iterator

import tinker
import torch

from ng_core.interop.tinker.saved import AdapterShape
from ng_core.interop.tinker.service import Service
from ng_core.jsontext import loads
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, RunError, UsageError
from trainer_server.backends.tinker import datums
from trainer_server.backends.tinker.datums import Ids, Slopes
from trainer_server.config import TrainerConfig

logger = logging.getLogger(__name__)
# As in torch's AdamW. The SDK's default is another.
_ADAM_EPSILON = 1e-8
# As Tinker and SkyRL name the norm before clipping.
_NORM_METRICS = ("unclipped_grad_l2:mean", "skyrl.ai/grad_norm")
_SUMMED_LOSS = "loss:sum"
_ASK_AGAIN = 408


class RemoteModel:
    def __init__(self, service: Service, config: TrainerConfig, adapter: AdapterShape, state: str | None) -> None:
        """It starts from the `tinker://` path of a state, or as a new adapter, which leaves the base model as it is."""
        self._service = service
        self._config = config
        self._adapter = adapter
        self._metadata = {"experiment_name": config.experiment_name, "trial_name": config.trial_name}
        self._sums = config.tinker.dialect == "standard"
        self._has_failed = False
        # Of the last sequences that were scored, for as long as the weights stay.
        self._scored: dict[Ids, torch.Tensor] = {}
        self._client = self._resumed(state) if state else self._new()
        self.id = self._client.model_id

    def require_sums(self) -> None:
        """On a service that averages, every gradient would be silently wrong."""
        if self._sums:
            with self._calling():
                pending = self._client.forward_backward([datums.to_score((0, 0))], "cross_entropy")
                output = pending.result(self._service.timeout)
            self._require_dialect(output)

    def logprobs(self, sequences: Iterable[Ids]) -> dict[Ids, torch.Tensor]:
        """Each tensor is [token], for those after the first."""
        wanted = dict.fromkeys(sequences)
        found = {ids: self._scored[ids] for ids in wanted if ids in self._scored}
        if new := [ids for ids in wanted if ids not in found]:
            data = list(map(datums.to_score, new))
            with self._calling():
                outputs = self._client.forward(data, "cross_entropy").result(self._service.timeout).loss_fn_outputs
            rows = [torch.tensor(output["logprobs"].data) for output in outputs]
            if [len(row) for row in rows] != [len(ids) - 1 for ids in new]:
                raise MeshError(ErrorType.UPSTREAM_BAD_REPLY, "Tinker did not give one log-prob for each token")
            found.update(zip(new, rows, strict=True))
        self._scored = found
        return found

    def step(self, sequences: list[Slopes], learning_rate: float) -> float:
        """Apply this gradient, and return its norm before clipping. That is NaN if the service does not say."""
        config = self._config
        data, loss = datums.for_sums(sequences) if self._sums else datums.for_means(sequences)
        adam = tinker.AdamParams(
            learning_rate=learning_rate,
            beta1=config.adam_betas[0],
            beta2=config.adam_betas[1],
            eps=_ADAM_EPSILON,
            weight_decay=config.weight_decay,
            grad_clip_norm=config.max_grad_norm or 0,
        )
        self._scored = {}
        with self._calling():
            # When both are queued, the service does them in one of its cycles.
            backward = self._client.forward_backward(data, loss)
            stepping = self._client.optim_step(adam)
            output = backward.result(self._service.timeout)
            metrics = stepping.result(self._service.timeout).metrics or {}
        self._require_dialect(output)
        norm = next((metrics[name] for name in _NORM_METRICS if name in metrics), None)
        if norm is not None and not math.isfinite(norm):
            raise RunError("Tinker has applied a gradient that is not finite; run again to resume from a checkpoint")
        return math.nan if norm is None else norm

    def save_state(self, name: str, ttl: int | None) -> str:
        with self._calling():
            return self._client.save_state(name, ttl).result(self._service.timeout).path

    def save_for_sampler(self, name: str, ttl: int | None) -> str:
        with self._calling():
            return self._client.save_weights_for_sampler(name, ttl).result(self._service.timeout).path

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """A call that failed may have run or not, and the service may wait for its number for ever."""
        if self._has_failed:
            raise RunError("an earlier call to Tinker failed, so the state of its weights is unknown")
        self._has_failed = True
        with self._service.errors_as_ours():
            yield
        self._has_failed = False

    def _require_dialect(self, output: tinker.ForwardBackwardOutput) -> None:
        url = self._service.base_url
        if self._sums and _SUMMED_LOSS not in output.metrics:
            raise UsageError(
                f"the service at {url} reports no `{_SUMMED_LOSS}`, so it may not sum losses as Tinker does. If it is "
                "SkyRL's JAX back end, which averages them, set the trainer's tinker.dialect to skyrl_jax"
            )
        if not self._sums and _SUMMED_LOSS in output.metrics:
            raise UsageError(f"tinker.dialect: the service at {url} sums losses, so it must be `standard`")

    def _new(self) -> tinker.TrainingClient:
        adapter = self._adapter
        with self._calling():
            pending = self._service.client.create_lora_training_client(
                adapter.base_model,
                rank=adapter.rank,
                seed=self._config.seed,
                train_mlp=adapter.train_mlp,
                train_attn=adapter.train_attn,
                # As `all-linear` means on the other back ends.
                train_unembed=False,
                user_metadata=self._metadata,
            )
            return pending.result(self._service.timeout)

    def _resumed(self, state: str) -> tinker.TrainingClient:
        create = self._service.client.create_training_client_from_state_with_optimizer
        with self._service.errors_as_ours(), contextlib.suppress(tinker.UnprocessableEntityError):
            return create(state, user_metadata=self._metadata).result(self._service.timeout)
        logger.info("this service can't make a model from a checkpoint, so it is loaded into a new one")
        client = self._new()
        asyncio.run(self._load_into(client.model_id, state))
        return client

    async def _load_into(self, model_id: str, state: str) -> None:
        """SkyRL's server knows only this earlier form of `load_weights`, which the SDK can no longer send."""
        send = self._service.send
        timeout = self._service.timeout
        reply = await send("load_weights", {"model_id": model_id, "path": state, "optimizer": True}, timeout)
        if reply.status == 200:
            future = {"request_id": loads(reply.body)["request_id"]}
            while (reply := await send("retrieve_future", future, timeout)).status == _ASK_AGAIN:
                await asyncio.sleep(1)
        if reply.status != 200 or "error" in loads(reply.body):
            kind = ErrorType.UPSTREAM_NOT_FOUND if reply.status == 404 else ErrorType.UPSTREAM_REJECTED
            raise MeshError(kind, f"Tinker at {self._service.base_url}: {reply.body[:1000].decode(errors='replace')}")
