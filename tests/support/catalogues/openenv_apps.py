"""Environments on the real OpenEnv library, and a run of one by OpenEnv's own server and client."""

import json
import subprocess
import sys
from urllib.error import URLError
from urllib.request import urlopen

from tests.support.project import free_port, wait_for

# Like most of OpenEnv's own, it allows one session in a process.
CLIMB = """
import os, random, signal
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from pydantic import field_validator

class Move(Action):
    by: int

    @field_validator("by")
    @classmethod
    def moves(cls, by):
        if by == 0:
            raise ValueError("you must move")
        return by

class Seen(Observation):
    height: int
    luck: float = 0

class Climb(Environment):
    def reset(self, seed=None, top=5):
        self.height, self.top = seed % 3, top
        return Seen(height=self.height, luck=random.random(), reward=100)

    def step(self, action):
        if action.by == 101:
            raise ValueError("illegal move: too far")
        if action.by == 102:
            raise OSError("the disk is full")
        if action.by == 103:
            return Seen(height="a bug")
        if action.by == 104:
            os.kill(os.getpid(), signal.SIGKILL)
        if action.by == 105:
            return Seen(height=0, done=True)
        self.height += action.by
        done = self.height >= self.top
        return Seen(height=self.height, done=done, reward=self.height if done else -0.25)

    @property
    def state(self):
        return State()

app = create_app(Climb, Move, Seen)
"""

JAR = """
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from openenv.core.env_server import Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

class Jar(MCPEnvironment):
    def __init__(self):
        self.coins = 0
        tools = FastMCP("jar")

        @tools.tool
        def add(coins: int) -> str:
            "Add coins."
            if coins < 0:
                raise ToolError("only adding is allowed")
            if coins > 100:
                raise OSError("the database was not found")
            self.coins += coins
            return f"{self.coins} coins"

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"goal": "Save 3 coins."})

    async def step_async(self, action, **_):
        observation = await super().step_async(action)
        observation.done = self.coins >= 3
        observation.reward = self.coins == 3
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()

app = create_app(Jar, CallToolAction, CallToolObservation)
"""

SAY_RED = """
from openenv.core.env_server import Action, Environment, Observation, State, create_app

class Word(Action):
    word: str

class SayRed(Environment):
    def reset(self):
        return Observation()

    def step(self, action):
        return Observation(done=True, reward=float("red" in action.word))

    @property
    def state(self):
        return State()

app = create_app(SayRed, Word, Observation)
"""

# Its optional web interface takes seconds to import.
_IMPORT = """
import sys
sys.modules["openenv.core.env_server.web_interface"] = None
import openenv.core
del sys.modules["openenv.core.env_server.web_interface"]
"""
_UVICORN = "import uvicorn; uvicorn.main()"
_CLIENT = """
import json, sys
from openenv.core.generic_client import GenericEnvClient

played = []
with GenericEnvClient(base_url=sys.argv[1]).sync() as env:
    for reset_args, actions in json.loads(sys.argv[2]):
        results = [env.reset(**reset_args)]
        for action in actions:
            if not results[-1].done:
                results.append(env.step(action))
        rewards = [result.reward for result in results[1:]]
        played.append({"observations": [result.observation for result in results], "rewards": rewards})
print(json.dumps(played))
"""


class OwnServer:
    """An environment's folder under uvicorn, as its own Dockerfile runs it."""

    def __init__(self, python, folder):
        self._python = python
        self._folder = folder
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    def __enter__(self):
        app = f"{self._folder.name}.server.app:app"
        command = [
            self._python,
            "-c",
            _IMPORT + _UVICORN,
            app,
            f"--app-dir={self._folder.parent}",
            f"--port={self._port}",
        ]
        # It hangs up on a client that leaves a ping unanswered for a second.
        command += ["--ws-ping-interval=0.2", "--ws-ping-timeout=1", "--log-level=warning"]
        self.process = subprocess.Popen(command, cwd=self._folder, stdout=sys.stderr)
        try:
            wait_for(self._answers, 600)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def play(self, episodes):
        """Each episode is the arguments of `reset` and a list of actions."""
        command = [self._python, "-c", _IMPORT + _CLIENT, self.url, json.dumps(episodes)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def _answers(self):
        assert self.process.poll() is None
        try:
            with urlopen(f"{self.url}/health"):
                return True
        except URLError:
            return False
