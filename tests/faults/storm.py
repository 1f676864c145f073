"""Seeded faults for a running mesh, and what the mesh holds when it is idle. It needs the `isolated` fixture."""

import collections
import contextlib
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from urllib.parse import urlsplit

import psutil

from tests.support.project import alive, request, wait_for
from tests.support.upstream import HANG_UP, error

SEED = int(os.environ.get("FAULT_SEED", 0))
GARBAGE = [b"<html>Bad gateway</html>", b"", b'{"choices": [{"message": {"content": "0', b"\xff\x00", b"null", b"{}"]
GARBAGE += [b'{"choices": []}', b'{"choices": [{"message": {"content": "0"}, "finish_reason": "error"}]}']
UPSTREAM_FAULTS = ("429", "500", "garbage", "silence", "hang up")
HELD = ("sessions_open", "traces_open", "sandboxes_running", "requests_in_flight", "requests_queued")


class Storm:
    """Each fault is a method, which returns only when it has seen its fault take effect."""

    def __init__(self, running, upstream, answer):
        """`answer` gives a healthy upstream's message for a Chat Completions request, or None for garbage."""
        self.running, self.random, self.struck = running, random.Random(SEED), collections.Counter()
        self._answer, self._due, self._served = answer, collections.deque(), collections.Counter()
        # Runs when a server is down, before the wait for its successor.
        self.meanwhile = lambda: None
        upstream.seen, upstream.behave = collections.deque(maxlen=0), self._behave

    def strike(self, fault, *arguments):
        print(time.strftime("%X"), fault.__name__, *arguments, flush=True)
        fault(*arguments)
        self.struck[fault.__name__] += 1

    def kill(self, key):
        with self._replaced(key) as process:
            process.kill()

    def freeze(self, key):
        """For good, so the launcher has to notice."""
        verdict = f"{key} was silent for"
        before = self.running.stderr.count(verdict)
        with self._replaced(key) as process:
            process.send_signal(signal.SIGSTOP)
        assert self.running.stderr.count(verdict) > before

    def stall(self, key):
        """A freeze that ends by itself."""
        process = self._process(key)
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        time.sleep(self.random.uniform(0.2, 1.5))
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGCONT)

    def reset(self, key):
        """The kernel aborts every connection to this server, and sends the callers a reset."""
        port = urlsplit(self.running.url(key)).port
        argv = ["ss", "--kill", "--no-header", "--tcp", "state", "established", f"sport = :{port}"]
        wait_for(lambda: subprocess.check_output(argv))

    def upstream(self, how):
        """The next few calls get this. `upstream_served` waits for them, since they may be held up until later."""
        self._due.extend([how] * self.random.randint(4, 12))

    def upstream_served(self):
        wait_for(lambda: not self._due, 200)
        return set(self._served)

    def footprint(self):
        """The open descriptors and memory of the launcher and each server, once the mesh holds nothing for anyone."""
        instances = request(f"{self.running.head}/server_instances").json
        processes = {i["process_name"]: self._process(i["process_name"]) for i in instances}
        processes["launcher"] = psutil.Process(self.running.process.pid)

        def held():
            pages = {i["process_name"]: request(f"{i['url']}/metrics").text for i in instances}
            lines = [(key, *line.split()) for key, page in pages.items() for line in page.splitlines()]
            return [line for line in lines if line[1].removeprefix("ng_") in HELD and float(line[2])]

        def connections():
            found = sorted((key, c.status) for key, p in processes.items() for c in p.net_connections() if c.raddr)
            # A trainer asks its sampler every second whether that still has the weights.
            return [] if found == [("model", "ESTABLISHED"), ("trainer", "ESTABLISHED")] else found

        for leftovers in (held, connections):
            with contextlib.suppress(AssertionError):
                wait_for(lambda: not leftovers())  # noqa: B023
            assert not leftovers()
        return {key: (process.num_fds(), process.memory_info().rss >> 20) for key, process in processes.items()}

    def assert_idle_as(self, before):
        after = self.footprint()
        for key, (descriptors, megabytes) in after.items():
            print(f"{key}: {before[key][0]} to {descriptors} descriptors, {before[key][1]} to {megabytes} MiB")
        for key, (descriptors, megabytes) in after.items():
            # Docker's client keeps a connection for each of the last 25 URLs that it has used.
            assert descriptors <= before[key][0] + 25 * (key == "sandbox"), key
            # Python keeps part of its peak, and a fault makes calls pile up.
            assert megabytes <= 1.25 * before[key][1] + 10, key

    def _process(self, key):
        def serving():
            assert self.running.process.poll() is None, self.running.output
            instance = self.running.instance(key)
            with contextlib.suppress(psutil.NoSuchProcess):
                return instance["status"] == "ready" and alive([psutil.Process(instance["pid"])])

        return wait_for(serving, 200)[0]

    @contextlib.contextmanager
    def _replaced(self, key):
        yield (process := self._process(key))
        self.meanwhile()
        wait_for(lambda: self._process(key) != process, 200)

    def _behave(self, seen):
        try:
            how = self._due.popleft()
        except IndexError:
            if message := self._answer(seen.body):
                return 200, {"choices": [{"message": message, "finish_reason": "stop"}]}, {}
            how = "garbage"
        else:
            self._served[how] += 1
        if how == "silence":
            time.sleep(60)
        faults = {"429": error(429, Retry_After=1), "500": error(500)}
        return (faults | {"garbage": (200, GARBAGE[seen.connection % len(GARBAGE)], {})}).get(how, HANG_UP)


class Disk:
    """A file system of its own, in memory."""

    def __init__(self, folder, megabytes):
        self.folder, self._size = folder, megabytes

    def __enter__(self):
        self.folder.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={self._size}m", "output", self.folder], check=True)
        return self

    def __str__(self):
        return self.folder.name

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.folder], check=True)

    @contextlib.contextmanager
    def full(self, spare=0):
        """It also takes whatever is freed meanwhile, as another program that is filling the disk would."""
        ballast, done = self.folder / "ballast", threading.Event()

        def excess():
            return shutil.disk_usage(self.folder).free - spare

        def fill():
            with ballast.open("ab", buffering=0) as file:
                while not done.wait(0 if (size := min(excess(), 2**20)) > 0 else 0.005):
                    with contextlib.suppress(OSError):
                        file.write(bytes(max(size, 0)))

        (filler := threading.Thread(target=fill)).start()
        try:
            wait_for(lambda: excess() <= 0)
            yield
        finally:
            done.set()
            filler.join()
            ballast.unlink()
