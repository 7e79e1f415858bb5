"""OpenTelemetry traces: a span for each request, with a child for each of its phases.

The spans are made from the timeline when the request has ended, so a token costs nothing.
"""

import logging
import os
import threading
import time
from enum import Enum
from importlib.metadata import version
from itertools import islice
from typing import Any
from urllib.parse import SplitResult, urlsplit

import requests
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from octavo_common import addresses, logs
from octavo_common.errors import FatalError, first_line
from octavo_scheduler.frontend.output.answer import Answer

_MAX_PHASES = 64  # a request that is preempted again and again must not flood the exporter
_FLUSH_SECONDS = 2
_LATENCY_NAMES = {"queue": "time_in_queue", "first_token": "time_to_first_token", "total": "e2e"}


class Tracer:
    """Sends spans from a thread, and drops them if the receiver is slow or down."""

    def __init__(self, endpoint: str) -> None:
        identity = {"service.name": "octavo", "service.version": version("octavo")}
        try:
            url = _parsed(endpoint)
            logging.getLogger("opentelemetry").addHandler(_ExportErrors(url))
            # The variables of OpenTelemetry, such as OTEL_SERVICE_NAME, come last, and so win.
            resource = Resource.create(identity).merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(url)))
        except (ValueError, OSError) as error:
            raise FatalError(f"--otlp-traces-endpoint: {first_line(error)}") from error
        self._tracer = self._provider.get_tracer("octavo")

    def record(self, answer: Answer, end: float) -> str:
        """Makes the spans of a request that has ended. Returns its trace's id."""
        epoch = time.time() - time.monotonic()

        def nanoseconds(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(answer.call.headers),
            trace.SpanKind.SERVER,
            self._attributes(answer),
            start_time=nanoseconds(answer.request.core.arrival),
        )
        parent = trace.set_span_in_context(span)
        for phase in islice(answer.timeline.phases(end), _MAX_PHASES * span.is_recording()):
            self._tracer.start_span(
                phase.name,
                parent,
                attributes={"octavo.worker": phase.worker_id} if phase.worker_id else None,
                start_time=nanoseconds(phase.start),
            ).end(nanoseconds(phase.end))
        if answer.outcome not in ("complete", "cancelled"):
            span.set_status(trace.StatusCode.ERROR, answer.outcome)
        span.end(nanoseconds(end))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def flush(self) -> None:
        """Sends the last spans. It waits only briefly for a receiver that is down."""
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        sending.join(_FLUSH_SECONDS)

    def _attributes(self, answer: Answer) -> dict[str, str | int | float]:
        """The gen_ai attributes: OpenTelemetry's token counts and vLLM's names. None has text."""
        params = answer.request.core.params
        usage = answer.usage
        return {
            "gen_ai.request.id": answer.id,
            "gen_ai.request.n": params.n,
            "gen_ai.request.max_tokens": params.max_tokens,
            "gen_ai.request.temperature": params.sampling.temperature,
            "gen_ai.request.top_p": params.sampling.top_p,
            "gen_ai.response.model": answer.model_name,
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.prompt_tokens": usage.prompt_tokens,
            "gen_ai.usage.completion_tokens": usage.completion_tokens,
            **{f"gen_ai.latency.{_LATENCY_NAMES[k]}": v for k, v in answer.timings.items()},
            "octavo.team": answer.call.team.name,
            "octavo.route": answer.call.route,
            "octavo.correlation_id": answer.correlation_id,
            "octavo.outcome": answer.outcome,
            "octavo.fingerprint": answer.fingerprint,
            "octavo.cached_tokens": usage.cached_tokens,
            "octavo.preemptions": answer.timeline.counts["preempted"],
            "octavo.moves": answer.timeline.counts["moving"],
        }


def _parsed(endpoint: str) -> SplitResult:
    url = urlsplit(endpoint if "//" in endpoint else f"//{endpoint}")
    if not url.hostname or url.scheme not in ("", "grpc", "http", "https") or url.port == 0:
        raise ValueError("it must look like http://HOST:4317 or http://HOST:4318/v1/traces")
    return url


def _setting(name: str) -> str:
    """OpenTelemetry's variable for traces, or else its variable for all signals."""
    prefix = "OTEL_EXPORTER_OTLP"
    return os.environ.get(f"{prefix}_TRACES_{name}") or os.environ.get(f"{prefix}_{name}", "")


def _has_tls(url: SplitResult) -> bool:
    if url.scheme in ("http", "https"):
        return url.scheme == "https"
    return _setting("INSECURE").lower() != "true"


def _exporter(url: SplitResult) -> SpanExporter:
    """gRPC, as in vLLM, unless the URL has a path or OpenTelemetry's variables ask for HTTP."""
    is_direct = addresses.is_loopback(url.hostname or "")
    protocol = _setting("PROTOCOL") or ("http/protobuf" if url.path.strip("/") else "grpc")
    if protocol == "grpc":
        if "@" in url.netloc:
            raise ValueError("gRPC takes no password in the URL: set OTEL_EXPORTER_OTLP_HEADERS")
        options: Any = (("grpc.enable_http_proxy", int(not is_direct)),)
        return grpc_exporter.OTLPSpanExporter(
            url.netloc, insecure=not _has_tls(url), channel_options=options
        )
    if protocol != "http/protobuf" or url.scheme not in ("http", "https"):
        raise ValueError(f"the protocol is grpc, or http/protobuf with a URL, and not {protocol}")
    session = requests.Session()
    session.trust_env = not is_direct
    url = url._replace(path=url.path.rstrip("/") or "/v1/traces")
    return http_exporter.OTLPSpanExporter(url.geturl(), session=session)


class _ExportErrors(logging.Handler):
    """Puts the library's complaints in our log, at a bounded rate."""

    def __init__(self, url: SplitResult) -> None:
        super().__init__()
        self._throttle = logs.Throttle(seconds=60)
        self._endpoint, self._has_tls = url.netloc.rpartition("@")[2], _has_tls(url)

    def emit(self, record: logging.LogRecord) -> None:
        record.args = tuple(map(_without_secrets, record.args or ()))
        self._throttle.warning(
            "tracing failed",
            record.name,
            cause=record.getMessage()[:300],
            endpoint=self._endpoint,
            tls=self._has_tls,
        )


def _without_secrets(value: object) -> object:
    """Keeps only a status or an error's type, since a message may quote a header or a password."""
    if isinstance(value, BaseException):
        return type(value).__name__
    return value if isinstance(value, int | float | Enum) else "(hidden)"
