"""Serves one of BEHAVIOR's activities, in OmniGibson 3.7, over Rollmesh's simulator routes.

It runs in OmniGibson's own Python 3.10, and needs only safetensors besides. See docs/simulators.md.

Isaac Sim has one world in a process, and steps only on the main thread. So this serves one environment, to one rollout
at a time.
"""

import argparse
import gc
import hmac
import json
import math
import os
import random
import time
import traceback
from collections.abc import Iterator, Mapping
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import urlsplit

import numpy
import safetensors.numpy

Arrays = dict[str, numpy.ndarray]
LOOPBACK = ("127.0.0.1", "localhost")
TOKEN_VARIABLE = "BEHAVIOR_TOKEN"
MAX_BODY_BYTES = 1 << 20
# Rollmesh's names for these failures. It sends a call again after the last, and starts a rollout over after a 410.
STATUSES = {
    "invalid_request": 400,
    "bad_config": 400,
    "unauthorized": 401,
    "not_found": 404,
    "state_lost": 410,
    "environment_error": 500,
    "overloaded": 429,
}


class Refusal(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def make_environment(config_path: str) -> Any:
    import omnigibson
    from omnigibson.macros import gm

    gm.HEADLESS = True
    # An activity's goal is made of object states, and some need transitions, such as slicing.
    gm.ENABLE_OBJECT_STATES = True
    gm.ENABLE_TRANSITION_RULES = True
    ours = {"env": {"automatic_reset": False, "flatten_obs_space": False, "flatten_action_space": False}}
    env = omnigibson.Environment(configs=[config_path, ours])
    # Isaac Sim switches the collector off, and OmniGibson then leaks.
    gc.enable()
    return env


def as_array(value: Any) -> numpy.ndarray:
    """OmniGibson gives torch's tensors, which may be on the GPU."""
    return numpy.asarray(value.cpu() if hasattr(value, "cpu") else value)


def cameras_in(observation: Mapping[str, Any], robot_name: str) -> Iterator[tuple[str, numpy.ndarray]]:
    """A robot's sensor is named `ROBOT:LINK:Camera:N`, where ROBOT is random unless the config gives it."""
    sensors = {**observation.get(robot_name, {}), **observation.get("external", {})}
    for name, readings in sensors.items():
        if isinstance(readings, Mapping) and "rgb" in readings:
            pixels = as_array(readings["rgb"])
            if pixels.dtype != numpy.uint8 or pixels.ndim != 3:
                raise ValueError(f"the camera '{name}' gives {pixels.dtype} of {list(pixels.shape)}, not bytes")
            yield name.removeprefix(f"{robot_name}:"), pixels[:, :, :3].copy()


class Activity:
    """The environment, with its observations and actions as Rollmesh's arrays."""

    def __init__(self, env: Any, instruction: str | None, pays_success: bool) -> None:
        if len(env.robots) != 1:
            raise ValueError(f"the config has {len(env.robots)} robots, and must have one")
        self._env = env
        self._robot = env.robots[0]
        self._instruction = instruction
        self._pays_success = pays_success
        self.is_running = False
        self._begin()
        self.spaces = self._describe()

    def reset(self, seed: int, autoreset: bool, video: bool) -> Arrays:
        import torch

        self._autoreset = autoreset
        self._video = video
        # OmniGibson's reset takes no seed, and draws from these.
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        self._begin()
        reply = stacked([self._observe()])
        if video:
            reply["frames"] = self._frame()[None]
        if self._instruction:
            reply["instruction"] = numpy.frombuffer(self._instruction.encode(), numpy.uint8)
        return reply

    def step(self, chunk: numpy.ndarray) -> Arrays:
        """Take the actions in turn, and drop those after the episode's end."""
        space = self._robot.action_space
        total = 0.0
        steps = 0
        frames = []
        for action in chunk.clip(space.low, space.high).astype(numpy.float32):
            self._raw, reward, terminated, truncated, info = self._env.step(action)
            steps += 1
            total += float(reward)
            if not math.isfinite(total):
                raise ValueError("a reward is not finite")
            self._success = self._success or bool(info["done"]["success"])
            terminated = bool(terminated or (self._pays_success and self._success))
            truncated = bool(truncated and not terminated)
            if self._video:
                frames.append(self._frame())
            if terminated or truncated:
                break
        outcome = {"steps": steps, "terminated": terminated, "truncated": truncated, "success": int(self._success)}
        outcome["reward"] = float(self._success) if self._pays_success else total
        reply = {name: numpy.array([value]) for name, value in outcome.items()}
        if frames:
            reply["frames"] = numpy.array(frames)
        return reply | stacked(self._observations_after(terminated, truncated))

    def _observations_after(self, terminated: bool, truncated: bool) -> list[Arrays]:
        """The one to act on comes before the last one of a truncated episode."""
        latest = self._observe()
        if not (terminated or truncated):
            return [latest]
        last = [latest] if truncated else []
        self.is_running = False
        if not self._autoreset:
            return last
        self._begin()
        return [self._observe(), *last]

    def _begin(self) -> None:
        self._raw, _ = self._env.reset()
        if not isinstance(self._raw, Mapping):
            raise ValueError("this OmniGibson gives a batch of observations; the server is written for 3.7")
        self._success = False
        self.is_running = True

    def _observe(self) -> Arrays:
        state = as_array(self._raw.get(self._robot.name, {}).get("proprio", [])).astype(numpy.float32)
        if not numpy.isfinite(state).all():
            raise ValueError("an observation is not finite")
        return {"state": state} | {f"image.{name}": pixels for name, pixels in cameras_in(self._raw, self._robot.name)}

    def _frame(self) -> numpy.ndarray:
        for _, pixels in cameras_in(self._raw, self._robot.name):
            return pixels
        raise ValueError("it has no camera to film with")

    def _describe(self) -> dict[str, Any]:
        space = self._robot.action_space
        if not hasattr(space, "low"):
            raise ValueError("the robot needs `action_type: continuous`")
        state_size = len(self._observe()["state"])
        readings = self._robot._get_proprioception_dict() if state_size else {}
        names = self._robot._proprio_obs if state_size else []
        return {
            "state_size": state_size,
            "images": {name: pixels.shape for name, pixels in cameras_in(self._raw, self._robot.name)},
            "action_size": len(space.low),
            "choices": None,
            "state_parts": {name: as_array(readings[name]).size for name in names},
        }


def stacked(observations: list[Arrays]) -> Arrays:
    names = observations[0] if observations else ()
    return {name: numpy.stack([observation[name] for observation in observations]) for name in names}


class Sessions:
    """It lends the activity to one rollout, and takes it back from one that has been silent for `lease` seconds."""

    def __init__(self, activity: Activity, lease: float) -> None:
        self.activity = activity
        self._lease = lease
        self._holder: str | None = None
        self._last_used = 0.0

    def reset(self, rollout: str, body: bytes) -> Arrays:
        try:
            request = {"num_envs": 1, "options": None, "autoreset": False, "video": False} | json.loads(body)
        except (ValueError, TypeError):
            raise Refusal("invalid_request", "the body must be a JSON object") from None
        if type(request.get("seed")) is not int or not 0 <= request["seed"] < 2**63:
            raise Refusal("invalid_request", "seed must be a whole number from 0")
        if request["num_envs"] != 1:
            raise Refusal("bad_config", "num_envs must be 1; for more environments, start more servers")
        if request["options"]:
            raise Refusal("invalid_request", "BEHAVIOR takes no reset_options; the server's config chooses the task")
        if self._holder not in (None, rollout) and time.monotonic() - self._last_used < self._lease:
            raise Refusal("overloaded", "another rollout has the environment")
        return self._run(rollout, self.activity.reset, request["seed"], request["autoreset"], request["video"])

    def step(self, rollout: str, body: bytes) -> Arrays:
        if rollout != self._holder:
            raise Refusal("state_lost", "this rollout's environment is gone: the server restarted, or lent it anew")
        try:
            actions = safetensors.numpy.load(body)["action"]
        except (safetensors.SafetensorError, KeyError):
            raise Refusal("invalid_request", "the body must be a safetensors file with 'action'") from None
        rows = int(self.activity.is_running)
        size = self.activity.spaces["action_size"]
        if actions.ndim != 3 or actions.shape[::2] != (rows, size) or not actions.size:
            raise Refusal("invalid_request", f"'action' must have the shape [{rows}, chunk, {size}]")
        if not numpy.isfinite(actions).all():
            raise Refusal("invalid_request", "'action' must hold finite numbers")
        return self._run(rollout, self.activity.step, actions[0])

    def close(self, rollout: str) -> None:
        if rollout == self._holder:
            self._holder = None

    def _run(self, rollout: str, work: Any, *arguments: Any) -> Arrays:
        """After a fault the rollout has no environment, so nothing more of that episode can be scored."""
        self._holder = None
        try:
            arrays = work(*arguments)
        except Exception as error:
            traceback.print_exc()
            raise Refusal("environment_error", f"BEHAVIOR failed: {type(error).__name__}: {error}") from None
        self._holder = rollout
        self._last_used = time.monotonic()
        return arrays


class Server(HTTPServer):
    # Callers wait here while the simulator steps.
    request_queue_size = 1024
    sessions: Sessions
    token: str | None


class Handler(BaseHTTPRequestHandler):
    """It closes each connection after its reply, so that no caller keeps the one thread."""

    server: Server
    timeout = 30

    def do_GET(self) -> None:
        self._answer()

    def do_POST(self) -> None:
        self._answer()

    def log_message(self, format: str, *arguments: Any) -> None:
        """A line for each step would drown OmniGibson's own log."""

    def _answer(self) -> None:
        status = 200
        try:
            body = self._read_body()
            self._admit()
            reply = self._route(body)
        except Refusal as refusal:
            status = STATUSES[refusal.kind]
            error = {"type": refusal.kind, "message": str(refusal), "server": None, "retryable": status in (410, 429)}
            reply = {"error": error}
        is_json = isinstance(reply, dict)
        data = json.dumps(reply).encode() if is_json else reply
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if is_json else "application/octet-stream")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            raise Refusal("invalid_request", f"the body must have a length of at most {MAX_BODY_BYTES} bytes")
        return self.rfile.read(int(length))

    def _admit(self) -> None:
        if token := self.server.token:
            if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), f"Bearer {token}".encode()):
                raise Refusal("unauthorized", f"set this server's `token` to its {TOKEN_VARIABLE}")
        elif "Origin" in self.headers or self.headers.get("Host", "").partition(":")[0] not in LOOPBACK:
            raise Refusal("unauthorized", "without a token, only programs that call it as 127.0.0.1 get in")

    def _route(self, body: bytes) -> dict[str, Any] | bytes:
        sessions = self.server.sessions
        route = f"{self.command} {urlsplit(self.path).path}"
        if route == "GET /health":
            return {"status": "ok"}
        if route == "GET /spaces":
            return sessions.activity.spaces
        if route not in ("POST /reset", "POST /step", "POST /close_session"):
            raise Refusal("not_found", f"there is no route {route}")
        if not (rollout := self.headers.get("X-Rollout-Id")):
            raise Refusal("invalid_request", "name the rollout in the header X-Rollout-Id")
        if route == "POST /close_session":
            sessions.close(rollout)
            return {}
        act = sessions.reset if route == "POST /reset" else sessions.step
        return safetensors.numpy.save(act(rollout, body))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", help="OmniGibson's YAML file, with the scene, the robot and the activity")
    parser.add_argument("--instruction", help="what the policy is told where a row has no prompt")
    parser.add_argument("--reward", choices=("success", "environment"), default="success")
    parser.add_argument("--host", default="127.0.0.1", help=f"any other address needs the variable {TOKEN_VARIABLE}")
    parser.add_argument("--port", type=int, default=11500)
    parser.add_argument("--lease", type=float, default=300, help="seconds after which a silent rollout gives way")
    options = parser.parse_args()
    token = os.environ.get(TOKEN_VARIABLE)
    if options.host not in LOOPBACK and not token:
        parser.error(f"to listen on {options.host}, set {TOKEN_VARIABLE}")
    if not os.path.isfile(options.config):
        parser.error(f"{options.config} is no file")
    # The port is taken first, because loading a scene takes minutes.
    with Server((options.host, options.port), Handler) as server:
        activity = Activity(make_environment(options.config), options.instruction, options.reward == "success")
        server.sessions = Sessions(activity, options.lease)
        server.token = token
        print(f"Ready. It listens on http://{options.host}:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
