"""Prometheus metrics and health checks for a long-running process."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from backtrail.errors import InputError


class Labelled(NamedTuple):
    name: str
    text: str
    label: str
    values: Mapping[str, float]  # by the label's value
    is_a_counter: bool = False


class Reading(NamedTuple):
    """`problem` makes /readyz fail; `stuck` makes /healthz fail too, and asks for a restart."""

    gauges: dict[str, tuple[str, float]]
    counters: dict[str, tuple[str, float]]
    findings: dict[str, int]
    problem: str
    stuck: bool
    labelled: Sequence[Labelled] = ()


class _Readings(Collector):
    def __init__(self, read: Callable[[], Reading]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        reading = self._read()
        yield from (GaugeMetricFamily(f"backtrail_{n}", text, value) for n, (text, value) in reading.gauges.items())
        yield from (CounterMetricFamily(f"backtrail_{n}", text, value) for n, (text, value) in reading.counters.items())
        findings = Labelled("findings", "Findings that paged", "code", reading.findings, is_a_counter=True)
        for each in (findings, *reading.labelled):
            kind = CounterMetricFamily if each.is_a_counter else GaugeMetricFamily
            family = kind(f"backtrail_{each.name}", each.text, labels=[each.label])
            for label, value in each.values.items():
                family.add_metric([label], value)
            yield family


def serve_monitoring(address: str, read: Callable[[], Reading]) -> None:
    registry = CollectorRegistry()
    registry.register(_Readings(read))
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            reading, kind = read(), "text/plain; charset=utf-8"
            if self.path == "/metrics":
                status, body, kind = 200, generate_latest(registry), CONTENT_TYPE_LATEST
            elif self.path in ("/healthz", "/readyz"):
                problem = "stuck" if reading.stuck else reading.problem if self.path == "/readyz" else ""
                status, body = 503 if problem else 200, f"{problem or 'ok'}\n".encode()
            else:
                status, body = 404, b"try /metrics, /healthz or /readyz\n"
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Probes would drown the log."""

    host, _, port = address.rpartition(":")
    try:
        server = ThreadingHTTPServer((host or "127.0.0.1", int(port)), Handler)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"cannot serve metrics at {address}: {error}") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
