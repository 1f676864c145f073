"""A proxy that passes every call on, and then spoils some of the replies."""

import contextlib
import http.client
import itertools
from collections import Counter, defaultdict
from urllib.parse import urlsplit

from tests.support.tinker import Loopback

DROP = "drop"


class FaultyProxy(Loopback):
    """`faults` has, for a route, what the first attempts at each of its calls get: a status, or DROP."""

    def __init__(self, target, **faults):
        super().__init__()
        self._target = urlsplit(target).netloc
        self._faults = faults
        self._attempts = defaultdict(itertools.count)
        self.spoilt = Counter()

    def answer(self, method, path, headers, data):
        passed_on = {name: value for name, value in headers.items() if name.lower() != "accept-encoding"}
        with contextlib.closing(http.client.HTTPConnection(self._target, timeout=600)) as connection:
            connection.request(method, path, data, passed_on)
            reply = connection.getresponse()
            body = reply.read()
        route = path.rpartition("/")[2]
        faults = self._faults.get(route, [])
        if (attempt := next(self._attempts[path, data])) >= len(faults):
            return reply.status, {"content-type": reply.headers.get("content-type", "text/plain")}, body
        self.spoilt[route] += 1
        return None if faults[attempt] == DROP else (faults[attempt], {"retry-after": 0.01}, b"injected fault")
