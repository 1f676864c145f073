"""The reply of vLLM's /inference/v1/generate, which takes pictures beside token ids. No I/O."""

from typing import Literal

from pydantic import Field, FiniteFloat, model_validator

from ng_core.jsontext import Json
from ng_core.protocol.body import Body


class _Scored(Body):
    token_id: int
    logprob: FiniteFloat


class _Logprobs(Body):
    content: list[_Scored] | None = None


class _Choice(Body):
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: Literal["stop", "length", "abort"]

    @model_validator(mode="after")
    def _a_logprob_for_each_id(self) -> "_Choice":
        if self.token_ids != [scored.token_id for scored in self.logprobs.content or ()]:
            raise ValueError("vLLM's log-probs do not match its ids")
        return self


class GeneratedTokens(Body):
    choices: list[_Choice] = Field(min_length=1)


def as_completion(reply: Json) -> Json:
    choice = reply["choices"][0]
    scored = choice["logprobs"].get("content") or []
    logprobs = {
        "token_logprobs": [token["logprob"] for token in scored],
        "top_logprobs": [{str(top["token_id"]): top["logprob"] for top in t.get("top_logprobs", ())} for t in scored],
    }
    choice = choice | {"logprobs": logprobs, "prompt_logprobs": reply.get("prompt_logprobs")}
    return {"choices": [choice], "usage": reply.get("usage")}
