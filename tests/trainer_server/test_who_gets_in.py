"""What the ranks and the broadcast's sender listen on, and what they do with the bytes that arrive."""

import asyncio
import contextlib
import re
import socket
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest

from tests.support.project import wait_for
from tests.support.tracing import FolderLearner, source_of
from tests.support.training import start_training, step_rows, write_task
from trainer_server.weight_sync.broadcast import BroadcastTransport

pytestmark = pytest.mark.training
# Python runs this as it starts, before torch can take a reference to any of these.
NO_UNPICKLING = """
    import os, pickle

    def refuse(*_, **__):
        raise AssertionError("a rank has unpickled something")

    if "RANK" in os.environ:
        pickle.load = pickle.loads = refuse
        pickle.Unpickler = type("Unpickler", (pickle.Unpickler,), {"load": refuse})
"""


def listening_on(processes):
    connections = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            connections += process.net_connections("tcp")
    return {each.laddr.ip.removeprefix("::ffff:") for each in connections if each.status == psutil.CONN_LISTEN}


@pytest.fixture
def outer_interface():
    """One that a cluster's users name in their shell's profile, for runs on several nodes."""
    for name, addresses in psutil.net_if_addrs().items():
        if name != "lo" and any(address.family == socket.AF_INET for address in addresses):
            return name
    pytest.skip("needs an interface besides loopback")


def test_the_ranks_of_one_node_listen_only_on_loopback(project, guesser, outer_interface):
    project.env["GLOO_SOCKET_IFNAME"] = outer_interface
    write_task(project, guesser, ranks=2, max_steps=10**6)
    training = start_training(project)
    wait_for(lambda: step_rows(project) or training.process.poll() is not None, 240)
    assert step_rows(project), training.output
    assert listening_on(training.descendants()) == {"127.0.0.1"}


@pytest.mark.slow
def test_ranks_on_two_nodes_train_save_and_resume_without_unpickling(project, guesser):
    hook = project.write("hook/sitecustomize.py", NO_UNPICKLING)
    project.env |= {"PYTHONPATH": str(hook.parent), "GLOO_SOCKET_IFNAME": "lo"}
    write_task(project, guesser, nodes=2)

    def train(steps):
        training = start_training(project, f"+max_steps={steps}")
        command = wait_for(lambda: re.search(r"joins with: (.*) NUMBER", training.stderr), 120)[1]
        project.start(*command.split(), "1")
        return training.ends_with(0)

    train(1)
    assert "resuming from run/checkpoints/step_1" in train(2).stderr
    assert [row["step"] for row in step_rows(project)] == [1, 2]


class Sampler:
    """Stands in for a model server and its SGLang on this machine, and joins a broadcast as that does."""

    key, adapter, replicas = "model", None, range(2)

    def __init__(self):
        self.mesh, self.book = self, {"model": [SimpleNamespace(url="http://127.0.0.1:9")] * 2}
        self.received = [{}, {}]

    async def call_json(self, key, path, replica):
        return {"count": 1, "host": None, "takes_nccl": False}

    async def push(self, replica, version, *, broadcast, wait):
        import torch
        import torch.distributed as dist

        store = dist.TCPStore(broadcast.host, broadcast.port, timeout=timedelta(seconds=120))
        for prefix in (broadcast.name, f"{broadcast.name}/", "cpu/"):
            store = dist.PrefixStore(prefix, store)
        group = dist.ProcessGroupGloo(store, 1, 2, timedelta(seconds=120))
        for name, _, shape in broadcast.tensors:
            self.received[replica][name] = torch.empty(shape)
            group.broadcast(self.received[replica][name], 0).wait()


def test_a_broadcast_to_this_machine_listens_only_on_loopback(guesser, monkeypatch, outer_interface):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", outer_interface)
    learner, sampler = FolderLearner(guesser), Sampler()
    with contextlib.closing(BroadcastTransport(source_of(learner), sampler, through_the_host=True)) as transport:
        asyncio.run(transport.stage())
        asyncio.run(transport.push(1))
        senders = [child for child in psutil.Process().children() if "broadcast_sender" in " ".join(child.cmdline())]
        assert listening_on(senders) == {"127.0.0.1"}
    assert all(received[name].equal(tensor) for received in sampler.received for name, tensor in learner.tensors())
