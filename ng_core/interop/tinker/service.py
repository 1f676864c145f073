"""A Tinker service through its SDK, with the SDK's errors as ours."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator

import tinker
from pydantic import SecretStr
from tinker.types import RequestErrorCategory, SupportedModel

from ng_core.client.http import HttpClient, HttpReply, proxy_for
from ng_core.client.retry import retrying
from ng_core.interop.tinker.access import PUBLIC_URL
from ng_core.jsontext import Json, dumps
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, did_you_mean

logger = logging.getLogger(__name__)
# Without a key, the SDK would send whichever it finds in the environment or the home folder.
_NO_KEY = "tml-none"
_ATTEMPTS_TO_CONNECT = 4
_SECONDS_TO_CONNECT = 30
_MAX_REPLY_BYTES = 2**20
_BY_STATUS = {
    400: ErrorType.UPSTREAM_REJECTED,
    401: ErrorType.UPSTREAM_UNAUTHORIZED,
    402: ErrorType.UPSTREAM_OUT_OF_QUOTA,
    403: ErrorType.UPSTREAM_UNAUTHORIZED,
    404: ErrorType.UPSTREAM_NOT_FOUND,
    413: ErrorType.UPSTREAM_REJECTED,
    422: ErrorType.UPSTREAM_REJECTED,
}


class Service:
    """Making one blocks until the service has shown that it has the model."""

    def __init__(self, base_url: str, api_key: SecretStr | None, base_model: str, timeout: float) -> None:
        self.base_url = base_url
        self.timeout = timeout
        self._key = _usable_key(base_url, api_key)
        os.environ.setdefault("TINKER_TELEMETRY", "0")
        logger.info("using %s on Tinker, at %s", base_model, base_url)
        try:
            # The SDK would try a wrong address for five minutes, and then not say what is wrong with it.
            asyncio.run(retrying(lambda: self.send("healthz", None, _SECONDS_TO_CONNECT), _ATTEMPTS_TO_CONNECT))
            with self.errors_as_ours():
                self.rest = tinker.RestClient(base_url=base_url, api_key=self._key)
                offered = self.rest.get_server_capabilities().result(timeout).supported_models
        except MeshError as error:
            advice = "Check base_url and api_key"
            if error.type == ErrorType.UPSTREAM_UNAUTHORIZED and self._key == _NO_KEY:
                advice = "No key was sent. Set api_key, because TINKER_API_KEY goes only to TINKER_BASE_URL"
            raise UsageError(f"{error.message}. {advice}") from None
        self.model = _model_among(offered, base_model, base_url)
        self.client = tinker.ServiceClient(base_url=base_url, api_key=self._key)

    @contextlib.contextmanager
    def errors_as_ours(self) -> Iterator[None]:
        """The SDK's errors have no common class, so put nothing but its calls into this."""
        try:
            yield
        except TimeoutError:
            message = f"Tinker at {self.base_url} gave no result within {self.timeout:g} s (timeout)"
            raise MeshError(ErrorType.UPSTREAM_UNAVAILABLE, message) from None
        except Exception as error:
            # What goes wrong while it polls comes inside a ValueError.
            cause = error.__cause__ if isinstance(error.__cause__, tinker.APIStatusError) else error
            raise MeshError(_type_of(cause), f"Tinker at {self.base_url}: {str(cause)[:1000]}") from cause

    async def send(self, route: str, body: Json | None, timeout: float) -> HttpReply:
        """Make a call that the SDK has no method for."""
        url = f"{self.base_url}/api/v1/{route}"
        data = None if body is None else dumps(body)
        headers = {"X-API-Key": self._key, "Content-Type": "application/json"}
        http = HttpClient(_MAX_REPLY_BYTES)
        try:
            return await http.send(url, data, headers, timeout=timeout, proxy=proxy_for(url))
        except ConnectionError as error:
            raise MeshError(ErrorType.UPSTREAM_UNAVAILABLE, f"can't reach Tinker at {self.base_url}: {error}") from None
        finally:
            await http.close()


def _usable_key(base_url: str, api_key: SecretStr | None) -> str:
    key = api_key.get_secret_value().strip() if api_key else ""
    if not key and base_url == PUBLIC_URL:
        raise UsageError("Tinker's public service needs a key: set TINKER_API_KEY, or api_key")
    return key or _NO_KEY


def _model_among(offered: list[SupportedModel], name: str, base_url: str) -> SupportedModel:
    """SkyRL's server takes any name, and uses the one model that it has."""
    by_name = {model.model_name: model for model in offered if model.model_name}
    if name not in by_name:
        raise UsageError(f"Tinker at {base_url} has no model '{name}'{did_you_mean(name, by_name)}")
    return by_name[name]


def _type_of(error: BaseException) -> ErrorType:
    if isinstance(error, tinker.APIStatusError):
        return _BY_STATUS.get(error.status_code, ErrorType.UPSTREAM_UNAVAILABLE)
    if isinstance(error, tinker.RequestFailedError) and error.category is RequestErrorCategory.User:
        return ErrorType.UPSTREAM_REJECTED
    return ErrorType.UPSTREAM_UNAVAILABLE
