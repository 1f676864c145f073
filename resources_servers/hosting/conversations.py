"""An environment's own turns: made for a live rollout, or made again to score a saved one."""

import inspect
from functools import partial

from pydantic import TypeAdapter, ValidationError

from ng_core.environment import Environment
from ng_core.episode_state import EpisodeState, digests_of_attributes, not_replayable
from ng_core.jsontext import Json
from ng_core.protocol.conversation import Consultation, EnvironmentTurn, Opening
from ng_core.protocol.responses import (
    CONSULTATIONS,
    ENDED_BY_ENVIRONMENT,
    STARTING_STATE,
    OutputItem,
    Response,
    text_of,
)
from resources_servers.hosting.results import environment_messages
from resources_servers.hosting.sessions import Session, Sessions

_EXCERPT = 80


class Conversations:
    def __init__(self, sessions: Sessions, *, stateless: bool) -> None:
        self._sessions = sessions
        # A stateless environment is scored without a replay.
        self._records = not stateless

    async def open(self, session_id: str, task: Json) -> tuple[Session, Opening]:
        episode = EpisodeState(recording=[] if self._records else None)
        session = await self._sessions.start(session_id, task, episode=episode)
        messages = await self._opening_turn(session)
        tools = None if session.tools is None else [tool.declaration() for tool in session.tools.values()]
        state = _state_of(session) if self._records and self._sessions.hooks.converses else {}
        consultations = _take_recording(episode)
        return session, Opening(messages=messages, tools=tools, consultations=consultations, starting_state=state)

    async def answer(self, session: Session, response: Response) -> EnvironmentTurn:
        episode = session.episode
        episode.recording = [] if self._records else None
        messages = await self._user_turn(session, response)
        return EnvironmentTurn(messages=messages, ended=episode.ended, consultations=_take_recording(episode))

    async def replay(self, session_id: str, task: Json, response: Response) -> Session:
        """A new session in the state that the conversation left. Any turn that now differs is an error."""
        session = await self._sessions.start(session_id, task, episode=EpisodeState(saved=_consultations_in(response)))
        tools = self._sessions.tools if session.tools is None else session.tools
        if any(call.name in tools for call in response.tool_calls):
            raise not_replayable("the model has called tools, and those are not run again")
        items = response.output
        position = _after(await self._opening_turn(session), items, 0)
        _check_starting_state(session, response)
        while position < len(items):
            if session.episode.ended:
                raise not_replayable(f"it now ends the episode after turn {session.episode.turn}")
            position = await self._replay_turn(session, response, position)
        if (response.model_extra or {}).get(ENDED_BY_ENVIRONMENT) and not session.episode.ended:
            raise not_replayable(f"it now goes on after turn {session.episode.turn}")
        # A judge that `verify` asks is asked anew.
        session.episode.saved = None
        return session

    async def _replay_turn(self, session: Session, response: Response, start: int) -> int:
        """Return where the model's next turn starts."""
        items = response.output
        end = _end_of_run(items, start, of_model=True)
        session.episode.turn += 1
        if any(item.type == "function_call" for item in items[start:end]):
            # It called tools that don't exist, and the agent has told it so.
            return _end_of_run(items, end, of_model=False)
        if end == len(items) and response.status == "incomplete":
            return end
        if end < len(items) and not self._sessions.hooks.answers:
            raise not_replayable("it has no user_turn, but the conversation goes on")
        if not self._sessions.hooks.answers:
            return end
        so_far = Response(output=items[:end], status="completed")
        after = _after(await self._user_turn(session, so_far), items, end)
        if after == start:
            raise not_replayable(f"item {start} of the response is neither the model's nor its own")
        return after

    async def _opening_turn(self, session: Session) -> list[Json]:
        session.is_opened = True
        if not self._sessions.hooks.speaks_first:
            return []
        return await self._sessions.run(session, "opening_turn", session.environment.opening_turn, environment_messages)

    async def _user_turn(self, session: Session, response: Response) -> list[Json]:
        call = partial(session.environment.user_turn, response)
        messages = await self._sessions.run(session, "user_turn", call, environment_messages)
        if not messages:
            session.episode.ended = True
        return messages


def _state_of(session: Session) -> dict[str, str]:
    attributes = vars(session.environment).items()
    given = inspect.get_annotations(Environment)
    return digests_of_attributes({name: value for name, value in attributes if name not in given})


def _check_starting_state(session: Session, response: Response) -> None:
    """A secret that `setup` draws at random need not show in anything that the environment says."""
    saved = (response.model_extra or {}).get(STARTING_STATE)
    for name, digest in _state_of(session).items():
        if isinstance(saved, dict) and saved.get(name, digest) != digest:
            raise not_replayable(f"self.{name} starts with another value than it did, so take it from the task")


def _take_recording(episode: EpisodeState) -> list[Consultation]:
    recorded = episode.recording or []
    episode.recording = None
    return recorded


def _consultations_in(response: Response) -> list[Consultation]:
    try:
        return TypeAdapter(list[Consultation]).validate_python((response.model_extra or {}).get(CONSULTATIONS, []))
    except ValidationError:
        raise not_replayable(f"its {CONSULTATIONS} are damaged") from None


def _end_of_run(items: list[OutputItem], start: int, *, of_model: bool) -> int:
    """Where the model's items end, or the tools' results."""
    end = start
    while end < len(items) and not items[end].is_environments_message:
        if (items[end].type == "function_call_output") == of_model:
            break
        end += 1
    return end


def _pictures_in(content: str | list[Json] | None) -> list[str]:
    return [part["image_url"] for part in content if "image_url" in part] if isinstance(content, list) else []


def _after(messages: list[Json], items: list[OutputItem], start: int) -> int:
    """Where these messages end among the saved items, in which they must stand at `start`."""
    end = start + len(messages)
    saved = [(item.role, item.text) for item in items[start:end] if item.is_environments_message]
    for index, message in enumerate(messages):
        now = (message["role"], text_of(message["content"]))
        if saved[index : index + 1] != [now]:
            before = repr(saved[index][1][:_EXCERPT]) if index < len(saved) else "nothing"
            raise not_replayable(f"it now says {now[1][:_EXCERPT]!r} where the response has {before}")
        if _pictures_in(message["content"]) != _pictures_in(items[start + index].content):
            raise not_replayable(f"it now shows other pictures with {now[1][:_EXCERPT]!r}")
    if end < len(items) and items[end].is_environments_message:
        raise not_replayable(f"it no longer says {items[end].text[:_EXCERPT]!r}")
    return end
