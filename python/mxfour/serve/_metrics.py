"""What /metrics shows."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mxfour.serve._choices import Choice, Usage
from mxfour.serve._worker import Worker

_SECONDS = [0.005 * 2**n for n in range(17)]
_LOAD = {
    "running": "Requests in the engine's batch",
    "waiting": "Requests that wait for room in it",
    "held_pages": "Pages of the cache that requests hold",
    "pages": "Pages of the cache",
}


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        for name, text in _LOAD.items():
            gauge = Gauge(f"mxfour_{name}", text, registry=own)
            gauge.set_function(lambda name=name: getattr(worker.load, name))  # type: ignore[misc]
        self.requests = Counter("mxfour_requests", "By how they ended", ["status"], registry=own)
        self._tokens = Counter("mxfour_tokens", "Of ended requests", ["kind"], registry=own)
        self.first_token = Histogram(
            "mxfour_first_token_seconds", "From the request", buckets=_SECONDS, registry=own
        )
        self.reply = Histogram(
            "mxfour_reply_seconds", "To the last token", buckets=_SECONDS, registry=own
        )

    def count(self, choices: Sequence[Choice], n: int) -> None:
        counts = Usage.of(choices, n)._asdict()
        for kind in ("drafted", "accepted"):
            counts[kind] = sum(getattr(choice.handle.completion, kind) for choice in choices)
        for kind, tokens in counts.items():
            self._tokens.labels(kind).inc(tokens)
