"""A small simulator and a policy of a user's own, with the mesh that joins them."""

import contextlib
import json
from http.client import HTTPConnection

import numpy

from ng_core.protocol.arrays import pack, unpack

CODE = '''
    import os, pathlib, signal, time
    import gymnasium, numpy
    from gymnasium import spaces

    class Corridor(gymnasium.Env):
        """A step right pays 1. The episode succeeds at place 3 and terminates at 5; it starts at seed % 3 - 2."""

        metadata = {"render_modes": ["rgb_array"]}
        seeded = 0

        def __init__(self, render_mode=None, continuous=False):
            place, eye = spaces.Box(-99, 99, (1,)), spaces.Box(0, 255, (9, 12, 3), numpy.uint8)
            self.observation_space = spaces.Dict(place=place, eye=eye)
            self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3, start=-1)
            self.place = numpy.zeros(1)

        def reset(self, seed=None, options=None):
            Corridor.seeded += seed is not None
            while Corridor.seeded > 9 and pathlib.Path("hold").exists():
                pathlib.Path("held").touch()
                time.sleep(60)
            self.place[0], self.fault = (seed or 2) % 3 - 2, (options or {}).get("fault")
            return self.seen(), {}

        def step(self, action):
            if self.fault == "raise":
                raise RuntimeError("the arm fell off")
            if self.fault == "die" and not pathlib.Path("died").exists():
                pathlib.Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                pathlib.Path("hangs").touch()
                time.sleep(600)
            self.place += action
            reward = numpy.nan if self.fault == "nan" else numpy.sum(action)
            return self.seen(), reward, self.place[0] >= 5, False, {"success": self.place[0] >= 3}

        def close(self):
            with open("closed", "a") as file:
                file.write("x")

        def seen(self):
            return {"place": self.place, "eye": self.render()}

        def render(self):
            return numpy.full((9, 12, 3), 100 + 10 * int(self.place[0]), numpy.uint8)
'''
NETWORKS = '''
    import torch

    class Obedient(torch.nn.Module):
        """Goes the way that it is told, and values an observation at its place, as the camera shows it."""

        def __init__(self, spaces, chunk_size):
            super().__init__()
            self.logits = torch.nn.Parameter(torch.zeros(chunk_size, 1, 3))

        def forward(self, images, state, instructions):
            told = torch.tensor([[50.0 * (way in text) for way in ("left", "stay", "right")] for text in instructions])
            return {"logits": self.logits + told[:, None, None], "value": images["eye"][:, 0, 0, 0] / 10 - 10}

    class NoValue(Obedient):
        def forward(self, *seen):
            return {"logits": super().forward(*seen)["logits"]}
'''


def corridor(project, env=None, model=None, agent=None, trainer=None):
    """Writes mesh.yaml, and returns it."""
    project.write("corridor.py", CODE)
    project.write("networks.py", NETWORKS)
    env = {"env_id": "corridor.py:Corridor", "max_episode_steps": 7} | (env or {})
    references = {"model_server": "model", "resources_server": "env"}
    config = {
        "env": {"resources_servers": {"gymnasium_env": env}},
        "model": {"responses_api_models": {"action_model": {"resources_server": "env"} | (model or {})}},
        "agent": {"responses_api_agents": {"embodied_agent": references | (agent or {})}},
    }
    if trainer is not None:
        project.write("train.jsonl", [{"prompt": "go"}])
        fields = {"model_server": "model", "train_fpath": "train.jsonl", "embodied": True, "groups_per_step": 1}
        config |= {"trainer": {"trainer_server": {"policy_trainer": fields | trainer}}, "output_dir": "run"}
    project.write("mesh.yaml", config)
    return config


class Session:
    """One rollout's calls to a simulator's routes."""

    def __init__(self, url, name="mine"):
        self._address = url.removeprefix("http://")
        self._headers = {"x-rollout-id": name}

    def reset(self, **request):
        return self._call("/reset", json.dumps(request))

    def step(self, actions):
        return self._call("/step", pack({"action": numpy.asarray(actions)}))

    def close(self):
        self._call("/close_session", b"")

    def _call(self, path, body):
        """The reply's arrays, or its JSON."""
        with contextlib.closing(HTTPConnection(self._address, timeout=280)) as connection:
            connection.request("POST", path, body, self._headers)
            reply = connection.getresponse()
            data = reply.read()
        return json.loads(data) if "json" in reply.headers["content-type"] else unpack(data)
