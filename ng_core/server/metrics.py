"""Request counters, and their Prometheus text."""

import time
from collections import Counter, defaultdict


class Metrics:
    def __init__(self) -> None:
        self.in_flight = 0
        self.queued = 0
        self._requests: Counter[tuple[str, int]] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def record(self, route: str, status: int, seconds: float) -> None:
        self._requests[route, status] += 1
        self._seconds[route] += seconds

    def render(self, gauges: dict[str, float]) -> str:
        lines = ["# TYPE ng_requests_total counter"]
        for (route, status), count in self._requests.items():
            lines.append(f'ng_requests_total{{route="{route}",status="{status}"}} {count}')
        lines.append("# TYPE ng_request_seconds_total counter")
        lines += [f'ng_request_seconds_total{{route="{route}"}} {total}' for route, total in self._seconds.items()]
        lines += ["# TYPE process_cpu_seconds_total counter", f"process_cpu_seconds_total {time.process_time()}"]
        for name, value in {"requests_in_flight": self.in_flight, "requests_queued": self.queued, **gauges}.items():
            lines += [f"# TYPE ng_{name} gauge", f"ng_{name} {value}"]
        return "\n".join(lines) + "\n"
