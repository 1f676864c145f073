"""What every agent shares: its routes, its session with the resources server, and scoring."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from pydantic import ValidationError, model_validator

from agent_servers.resources import Resources, Session
from agent_servers.tracing import read_trace, tracing
from agent_servers.transcript import Transcript
from ng_core.config.schema import ModelRef, ResourcesRef, ServerConfig
from ng_core.episode import Episode, Limits, Tokens, Trajectory, claim
from ng_core.errors import MeshError, bad_request, describe_invalid
from ng_core.jsontext import Json, dumps
from ng_core.rollout import Rollout
from ng_core.server.base import Call, Route, Server
from ng_core.wire import (
    OUTPUT_FIELDS,
    Response,
    ResponsesRequest,
    RunRequest,
    VerifyRequest,
    check,
    check_score,
    keep_aside,
    without_nulls,
)


class AgentConfig(ServerConfig):
    model_server: ModelRef
    resources_server: ResourcesRef | None = None


class RunMode(Limits, extra="forbid"):
    """The query of `/run`."""

    episode: bool = False
    verify_only: bool = False

    @property
    def needs_trace(self) -> bool:
        return bool(self.episode or self.max_prompt_tokens or self.max_sequence_tokens)

    @model_validator(mode="after")
    def _not_both(self) -> "RunMode":
        if self.needs_trace and self.verify_only:
            raise ValueError("an episode's tokens can't be had from a saved response")
        return self


class Agent(Server):
    kind = "responses_api_agents"
    config: AgentConfig

    async def play(self, transcript: Transcript, rollout: Rollout, session: Session | None) -> str:
        """Run one episode into `transcript`, and return why it ended."""
        raise NotImplementedError

    async def ask_model(self, request: Json, rollout: Rollout) -> Json:
        model = self.config.model_server.name
        reply = await self.mesh.call_json(model, f"{rollout.model_path}/v1/responses", dumps(request), rollout=rollout)
        if not isinstance(reply.get("output"), list):
            raise MeshError("bad_reply", "/v1/responses answered without an output", status=502, server=model)
        return reply

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self.mesh = self.context.connect()
        reference = self.config.resources_server
        self.resources = Resources(self.mesh, reference.name) if reference else None
        async with aclosing(self.mesh):
            yield

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/run", self.run, RunRequest, VerifyRequest, "A row in, the scored row out"),
            Route("POST", "/v1/responses", self.respond, ResponsesRequest, Response, "An episode, without a score"),
        ]

    async def respond(self, call: Call) -> Json:
        params, rollout = call.json(), Rollout.of_request(call.headers)
        check(ResponsesRequest, params)
        if self.resources is None:
            transcript = _transcript(params, [])
            await self.play(transcript, rollout, None)
            return transcript.response()
        listing = await self.resources.listing()
        transcript = _transcript(params, listing.tools)
        with self.resources.session(listing, {"responses_create_params": params}, rollout) as session:
            await self._play_in(session, transcript)
        return transcript.response()

    async def run(self, call: Call) -> Json:
        if self.resources is None:
            raise bad_request("this agent has no resources_server to score with, so it serves /v1/responses only")
        mode, row = check(RunMode, call.query), call.json()
        check(RunRequest, row)
        if mode.verify_only:
            check(VerifyRequest, row)
            played = {"response": row.pop("response"), "termination": row.pop("termination", None)}
        for name in row.keys() & OUTPUT_FIELDS:
            keep_aside(row, name)

        listing = await self.resources.listing()
        transcript = _transcript(row["responses_create_params"], listing.tools)
        with self.resources.session(listing, row, Rollout.of_request(call.headers)) as session:
            if mode.needs_trace:
                played, tokens = await self._play_traced(session, transcript, mode)
            elif not mode.verify_only:
                played = await self._play_in(session, transcript)
            try:
                verdict = await session.verify(played["response"])
                check_score(verdict, self.resources.key, row if session.foreign else None)
            except MeshError as error:
                error.partial = played | {"verify_only": session.can_verify_alone and not mode.episode}
                raise
        if mode.episode:
            verdict["episode"] = _episode(verdict, tokens, self.resources.key).model_dump()
        return _scored_row(row, played, verdict)

    async def _play_in(self, session: Session, transcript: Transcript) -> Json:
        try:
            await session.begin(transcript.params.get("tools", []))
            termination = await self.play(transcript, session.rollout, session)
        except MeshError as error:
            error.partial = {"response": transcript.response()} if transcript.started else {}
            raise
        return {"response": transcript.response(), "termination": termination}

    async def _play_traced(
        self, session: Session, transcript: Transcript, limits: Limits
    ) -> tuple[Json, Tokens | None]:
        model = self.config.model_server.name
        async with tracing(self.mesh, model, session.rollout, limits):
            played = await self._play_in(session, transcript)
            [tokens] = claim(await read_trace(self.mesh, model, session.rollout), [transcript.response_ids])
        return played, tokens


def _transcript(params: Json, environment_tools: list[Json]) -> Transcript:
    params = without_nulls(params)
    if params.get("stream"):
        raise bad_request("an agent can't stream its reply")
    return Transcript(
        params | {"tools": environment_tools} if environment_tools and not params.get("tools") else params
    )


def _episode(verdict: Json, tokens: Tokens | None, verifier: str) -> Episode:
    try:
        rewards = {name: verdict[name] for name in ("reward", "turn_rewards", "turn_discount") if name in verdict}
        return Episode(trajectories=[Trajectory(role="policy", payload=tokens, **rewards)])
    except ValidationError as error:
        raise MeshError("bad_reply", describe_invalid(error), status=502, server=verifier) from None


def _scored_row(row: Json, played: Json, verdict: Json) -> Json:
    # A foreign verifier echoes the row and the response in its own spelling.
    fields = {name: value for name, value in verdict.items() if name not in ("responses_create_params", *played)}
    for name, value in fields.items():
        if name in row and row[name] != value:
            keep_aside(row, name)
    return row | played | fields
