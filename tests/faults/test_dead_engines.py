"""Engines that die, freeze or vanish at a chosen point of their work, and engines that are only busy."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ng_core.protocol.errors import MeshError
from tests.faults.engines import STAND_IN, Engine, engines_under, stand_in_environment, stand_in_fields
from tests.support.models import Reference
from tests.support.project import alive, free_port, mesh, request, wait_for
from tests.support.tracing import Traced, broadcast, push

PATIENCE = 3
# An engine's first broadcast waits for three processes to import torch.
BROADCAST_PATIENCE = 20
IMPATIENT = """
    from models_servers.tokens import engine_silence
    engine_silence.SILENT_SECONDS = {seconds}

    from models_servers.{engine}_model import app

    class Impatient(app.{server}):
        pass
"""
HOSTS = ("127.0.0.2", "127.0.0.3")
STRIKES = {
    "killed": lambda engine: engine.front_end.kill(),
    "scheduler killed": lambda engine: engine.scheduler.kill(),
    "frozen": lambda engine: engine.front_end.suspend(),
    "scheduler frozen": lambda engine: engine.scheduler.suspend(),
}


def impatient(project, engine="sglang", server="SGLangModel", seconds=PATIENCE):
    project.write("impatient.py", IMPATIENT.format(seconds=seconds, engine=engine, server=server))
    return {"entrypoint": "impatient.py:Impatient"}


class Sampler:
    """A model server on stand-ins, whose samples are checked against the weights that it was last given."""

    def __init__(self, project, model, stack, pool):
        self._project, self._model, self._stack, self.pool = project, model, stack, pool
        self._attached, self._version, self._reference = [], 0, Reference(model)

    def start(self, launched, engines=2, seconds=PATIENCE):
        if launched:
            fields = stand_in_fields(self._project) | {"engines": engines}
        else:
            self._attached = [self._start_engine(host) for host in HOSTS[:engines]]
            fields = {"base_url": [f"http://{host}:{e.port}" for host, e in zip(HOSTS, self._attached, strict=False)]}
        fields |= impatient(self._project, seconds=seconds) | {"model_name": str(self._model), "max_new_tokens": 3}
        self.running = self._project.start_mesh(mesh({"impatient": fields}))
        self.url = self.running.url("model")
        return self

    def engines(self):
        return self._attached or wait_for(lambda: len(found := engines_under(self.running)) == 2 and found)

    def sample(self, count=16):
        """Enough rollouts for each engine to be the home of some. It returns what waits for them and checks them."""

        def one():
            traced = Traced(self.url)
            reply = request(f"{traced.base}/completions", {"prompt": "user say red"}, timeout=200)
            assert reply.status == 200, reply.text
            assert not traced.trace().fault
            return traced.trace().exchanges[0]

        def check():
            for exchange in (future.result() for future in futures):
                expected = self._reference.logprobs(exchange.added_ids, exchange.sampled_ids, 1)
                assert exchange.logprobs == pytest.approx(expected, abs=1e-4)

        futures = [self.pool.submit(one) for _ in range(count)]
        return check

    def new_weights(self):
        self._version += 1
        folder = self._project.folder / f"weights_{self._version}"
        self._reference.save_changed(folder, self._version)
        return self.url, folder, self._version

    @contextlib.contextmanager
    def holding(self, route, engine):
        """It yields what waits until the engine is at that work."""
        hold = self._project.folder / f"{route}_{engine.port}"
        hold.with_suffix(".reached").unlink(missing_ok=True)
        hold.touch()
        try:
            yield lambda: wait_for(hold.with_suffix(".reached").exists)
        finally:
            hold.unlink()

    def until_it_serves(self, engine):
        """With the last weights. It may also go on with replies that were given up before."""
        route = f"version_{self._version}"
        with self.holding(route, engine):
            reached, checks = self._project.folder / f"{route}_{engine.port}.reached", []
            wait_for(lambda: checks.append(self.sample(4)) or time.sleep(0.3) or reached.exists())
        for check in checks:
            check()

    def _start_engine(self, host):
        port = free_port()
        argv = [sys.executable, STAND_IN, "--model-path", self._model, "--host", host, "--port", str(port)]
        process = subprocess.Popen(argv, env=os.environ | stand_in_environment(self._project), start_new_session=True)
        self._stack.callback(process.wait)
        self._stack.callback(os.killpg, process.pid, signal.SIGKILL)
        return Engine(port, psutil.Process(process.pid))


@pytest.fixture
def sampler(project, guesser):
    pool = ThreadPoolExecutor(64)
    with contextlib.ExitStack() as stack:
        stack.callback(pool.shutdown, wait=False)
        yield Sampler(project, guesser, stack, pool)


@contextlib.contextmanager
def frozen(process):
    process.suspend()
    yield
    process.resume()


@contextlib.contextmanager
def vanished(host):
    """Nothing reaches it, and no connection is told so. The rule for local addresses has to make way."""
    for rule in ("add pref 9 lookup local", "del pref 0", f"add pref 1 to {host} blackhole"):
        subprocess.run(["ip", "rule", *rule.split()], check=True)
    yield
    for rule in ("del pref 1", "add pref 0 lookup local", "del pref 9"):
        subprocess.run(["ip", "rule", *rule.split()], check=True)


@pytest.mark.faults
def test_rollouts_leave_a_running_engine_whose_scheduler_has_frozen(sampler):
    victim, _ = sampler.start(launched=False).engines()
    with frozen(victim.scheduler):
        sampler.sample()()
    assert f":{victim.port} is passed over: its scheduler has not answered" in sampler.running.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["frozen", "scheduler frozen", "vanished"])
def test_a_running_engine_is_passed_over_and_gets_the_new_weights_when_it_is_back(sampler, fault):
    def gone():
        return vanished(HOSTS[0]) if fault == "vanished" else frozen(parts[fault])

    victim, _ = sampler.start(launched=False).engines()
    parts = {"frozen": victim.front_end, "scheduler frozen": victim.scheduler}
    with sampler.holding("generate", victim) as reached:
        check = sampler.sample()
        reached()
        with gone():
            check()
            push(*sampler.new_weights())
            sampler.sample()()
    sampler.until_it_serves(victim)

    with sampler.holding("update_weights_from_disk", victim) as reached:
        pushing = sampler.pool.submit(push, *sampler.new_weights())
        reached()
        with gone():
            pushing.result(60)
            sampler.sample()()
    sampler.until_it_serves(victim)
    assert sampler.running.stderr.count("is passed over") == 2


@pytest.mark.slow
@pytest.mark.parametrize("strike", STRIKES)
def test_a_launched_engine_is_started_again_with_the_new_weights(sampler, strike):
    sampler.start(launched=True)
    push(*sampler.new_weights())
    for index, route in enumerate(["generate", "update_weights_from_disk"]):
        victim = sampler.engines()[index]
        processes = [victim.front_end, victim.scheduler]
        with sampler.holding(route, victim) as reached:
            finish = (
                sampler.sample() if route == "generate" else sampler.pool.submit(push, *sampler.new_weights()).result
            )
            reached()
            STRIKES[strike](victim)
            wait_for(lambda: not alive(processes))  # noqa: B023
        finish()
        sampler.until_it_serves(victim)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["init_weights_update_group", "update_weights_from_distributed"])
@pytest.mark.parametrize(
    ("launched", "strike"), [(True, "killed"), (True, "scheduler frozen"), (False, "scheduler frozen")]
)
def test_a_broadcast_that_loses_an_engine_ends_and_a_later_one_is_served(sampler, launched, strike, route):
    def is_pushed():
        with contextlib.suppress(MeshError):
            broadcast(*weights)
            return True

    victim, _ = sampler.start(launched, seconds=BROADCAST_PATIENCE).engines()
    weights = sampler.new_weights()
    with sampler.holding(route, victim) as reached:
        pushing = sampler.pool.submit(is_pushed)
        reached()
        STRIKES[strike](victim)
        was_pushed = pushing.result(120)
    # As often as a trainer tries.
    assert was_pushed or any(is_pushed() for _ in range(4))
    sampler.sample()()


@pytest.mark.slow
def test_a_launched_engine_that_waits_for_a_dead_sender_is_started_again(project, sampler):
    stuck, _ = sampler.start(launched=True).engines()
    push(*sampler.new_weights())
    with sampler.holding("init_weights_update_group", stuck) as reached:
        others = set(psutil.Process().children())
        pushing = sampler.pool.submit(broadcast, sampler.url, project.folder / "weights_1", 2)
        reached()
        [sender] = set(psutil.Process().children()) - others
        sender.kill()
        with pytest.raises(MeshError, match="did not load the weights"):
            pushing.result(60)
        wait_for(lambda: not alive([stuck.front_end]))
    sampler.until_it_serves(stuck)


@pytest.mark.slow
@pytest.mark.parametrize("launched", [True, False])
def test_a_busy_engine_is_not_blamed(sampler, launched):
    def outwait(route, start, *engines):
        with contextlib.ExitStack() as stack:
            waits = [stack.enter_context(sampler.holding(route, engine)) for engine in engines]
            finish = start()
            for reached in waits:
                reached()
            time.sleep(2 * PATIENCE)
        finish()

    def start_push():
        return sampler.pool.submit(push, *sampler.new_weights()).result

    engines = sampler.start(launched).engines()
    outwait("generate", sampler.sample, engines[0])
    # As when each builds a kernel.
    outwait("step", sampler.sample, *engines)
    outwait("update_weights_from_disk", start_push, *engines[: 1 if launched else 2])
    assert request(f"{sampler.url}/weights/release", {}).status == 200
    weights, check = sampler.new_weights(), sampler.sample()
    time.sleep(2 * PATIENCE)
    push(*weights)
    check()
    assert sampler.engines() == engines
    assert not any(words in sampler.running.stderr for words in ("passed over", "is killed", "retrying"))


@pytest.mark.slow
def test_a_call_to_the_only_engine_fails_with_the_cause(project, upstream):
    """vLLM, as a plain endpoint."""
    upstream.behave = lambda seen: time.sleep(100)
    fields = {"model_name": "m", "base_url": upstream.origin, "max_retries": 1}
    running = project.start_mesh(mesh({"impatient": fields | impatient(project, "vllm", "VllmModel")}))
    reply = request(f"{running.url('agent')}/run", {"responses_create_params": {"input": "a"}}).json
    assert "reward" not in reply
    assert reply["error"]["type"] == "upstream_unavailable"
    assert "it has not answered for" in reply["error"]["message"]
