"""What every agent shares: its routes, its session with the resources server, and scoring."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from agent_servers.resources import Resources, Session
from agent_servers.transcript import Transcript
from ng_core.config.schema import ModelRef, ResourcesRef, ServerConfig
from ng_core.errors import MeshError, bad_request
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


class Agent(Server):
    kind = "responses_api_agents"
    config: AgentConfig

    async def play(self, transcript: Transcript, rollout: Rollout, session: Session | None) -> str:
        """Run one episode into `transcript`, and return why it ended."""
        raise NotImplementedError

    async def ask_model(self, request: Json, rollout: Rollout) -> Json:
        model = self.config.model_server.name
        reply = await self.mesh.call_json(model, "/v1/responses", dumps(request), rollout=rollout)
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
            transcript = Transcript(without_nulls(params))
            await self.play(transcript, rollout, None)
            return transcript.response()
        listing = await self.resources.listing()
        with self.resources.session(listing, {"responses_create_params": params}, rollout) as session:
            return (await self._episode(session))["response"]  # type: ignore[no-any-return]

    async def run(self, call: Call) -> Json:
        if self.resources is None:
            raise bad_request("this agent has no resources_server to score with, so it serves /v1/responses only")
        if unknown := call.query.keys() - {"verify_only"}:
            raise bad_request(f"the query parameter '{min(unknown)}' is not supported")
        row, episode = call.json(), None
        check(RunRequest, row)
        if call.query.get("verify_only") == "true":
            check(VerifyRequest, row)
            episode = {"response": row.pop("response"), "termination": row.pop("termination", None)}
        for name in row.keys() & OUTPUT_FIELDS:
            keep_aside(row, name)

        listing = await self.resources.listing()
        with self.resources.session(listing, row, Rollout.of_request(call.headers)) as session:
            episode = episode or await self._episode(session)
            try:
                verdict = await session.verify(episode["response"])
                check_score(verdict, self.resources.key)
            except MeshError as error:
                error.partial = episode | {"verify_only": session.can_verify_alone}
                raise
        return _scored_row(row, episode, verdict)

    async def _episode(self, session: Session) -> Json:
        params = without_nulls(session.row["responses_create_params"])
        if not params.get("tools") and session.listing.tools:
            params["tools"] = session.listing.tools
        transcript = Transcript(params)
        try:
            await session.seed()
            termination = await self.play(transcript, session.rollout, session)
        except MeshError as error:
            error.partial = {"response": transcript.response()} if transcript.started else {}
            raise
        return {"response": transcript.response(), "termination": termination}


def _scored_row(row: Json, episode: Json, verdict: Json) -> Json:
    # A foreign verifier echoes the row and the response in its own spelling.
    fields = {name: value for name, value in verdict.items() if name not in ("responses_create_params", *episode)}
    for name, value in fields.items():
        if name in row and row[name] != value:
            keep_aside(row, name)
    return row | episode | fields
