"""LoRA adapters on the real engines. The tests share a server, and so run in this order."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ng_core.protocol.errors import MeshError
from ng_core.protocol.weights import Adapter
from tests.support.models import Reference, engine_fields
from tests.support.project import Project, alive, mesh, request, wait_for
from tests.support.tracing import Traced, push

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]
RANK = 4
# Long enough for an engine to keep in its prefix cache.
PROMPT = list(range(1000, 1200))


class Policy:
    """A model server, and what each version that it was given should compute."""

    def __init__(self, running, model, folder):
        self.running, self.model, self.folder = running, model, folder
        self.url = running.url("model")
        self.references = {0: Reference(model)}

    def push_adapter(self, version, rank=RANK, modules="all-linear", **options):
        folder = self.folder / str(version)
        self.references[version] = Reference(self.model).save_adapted(folder, version, rank, modules)
        push(self.url, folder, version, Adapter(rank=rank, alpha=2 * rank), **options)

    def push_whole(self, version):
        folder = self.folder / str(version)
        self.references[version] = Reference(self.model).save_changed(folder, version)
        push(self.url, folder, version)

    def sample(self, **settings):
        """The versions of one reply, each of whose log-probs is checked."""
        traced = Traced(self.url)
        reply = request(f"{traced.base}/completions", {"prompt": PROMPT, "max_tokens": 8, **settings}, timeout=600)
        assert reply.status == 200, reply.text
        [exchange] = traced.trace().exchanges
        tokens = (exchange.added_ids, exchange.sampled_ids, exchange.temperature)
        expected = {version: self.references[version].logprobs(*tokens) for version in {0, *exchange.versions}}
        by_version = [expected[version][at] for at, version in enumerate(exchange.versions)]
        assert exchange.logprobs == pytest.approx(by_version, abs=1e-3)
        assert not any(exchange.versions) or by_version != pytest.approx(expected[0], abs=3e-3)
        return set(exchange.versions)


@pytest.fixture(scope="module", params=[pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("sglang", "vllm")])
def policy(request, tiny_model, tmp_path_factory):
    engine = request.param
    fields = {"model_name": str(tiny_model), "training": {"lora": {"rank": RANK}}, **engine_fields(engine, RANK)}
    with Project(tmp_path_factory.mktemp(engine)) as project:
        yield Policy(project.start_mesh(mesh({f"{engine}_model": fields})), tiny_model, project.folder)


def test_it_says_what_it_is(policy):
    abilities = request(f"{policy.url}/weights").json["abilities"]
    assert (abilities["takes_adapters"], abilities["dtype"], abilities["gpus"]) == (True, "float32", [])
    assert policy.sample() == {0}


def test_each_version_matches_peft(policy):
    policy.push_adapter(1)
    assert policy.sample() == policy.sample(temperature=0.5) == {1}
    policy.push_adapter(2, shared=False)
    assert policy.sample() == {2}
    policy.push_adapter(3, rank=2, modules=["q_proj", "v_proj", "gate_proj"])
    assert policy.sample() == {3}


def test_an_adapter_that_it_was_not_started_for_is_refused(policy):
    for misfit in ({"rank": 9}, {"modules": ["lm_head"]}):
        with pytest.raises(MeshError, match=r"not started for an adapter|no part of a plain LoRA"):
            policy.push_adapter(99, **misfit)
    assert policy.sample() == {3}


def test_whole_weights_replace_an_adapter_and_the_reverse(policy):
    policy.push_whole(4)
    assert policy.sample() == {4}
    policy.push_adapter(5)
    assert policy.sample() == {5}


def test_replies_go_on_across_a_release_and_a_push(policy):
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(policy.sample, max_tokens=200, temperature=2) for _ in range(4)]
        assert request(f"{policy.url}/weights/release", {}).status == 200
        policy.push_adapter(6)
        assert {6} <= set().union(*(reply.result() for reply in replies)) <= {5, 6}


@pytest.mark.slow
def test_after_a_kill_the_last_adapter_serves_again(policy):
    [engine] = (c for c in psutil.Process(policy.running.instance("model")["pid"]).children() if "-m" in c.cmdline())
    doomed = [engine, *engine.children(recursive=True)]
    engine.kill()
    wait_for(lambda: not alive(doomed))
    assert policy.sample() == {6}
