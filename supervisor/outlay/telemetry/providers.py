"""Chooses where spans and metrics go. No global provider is ever installed."""

import os
import threading
from typing import Any

import anyio.to_thread
from opentelemetry import metrics, trace

from outlay.telemetry.metrics import Metrics
from outlay_protocol.errors import UsageError

_EXPORT_EVERY_MS = 1_000
_QUEUED_SPANS = 16_384
_FLUSH_SECONDS = 1.0
_PROTOCOL = "http/protobuf"


def exports(signal: str) -> bool:
    """Whether the standard variables ask for TRACES or METRICS to be sent over OTLP."""
    variables = ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    chosen = os.environ.get(f"OTEL_{signal}_EXPORTER")
    return "otlp" in chosen if chosen else any(map(os.environ.get, variables))


def trace_link(trace_id: str) -> str:
    jaeger = os.environ.get("OUTLAY_JAEGER_URL") or "http://localhost:16686"
    return f"{jaeger.rstrip('/')}/trace/{trace_id}"


class Telemetry:
    """The providers that were given, else the application's, else private ones if OTLP is set."""

    def __init__(
        self, tracing: trace.TracerProvider | None, metering: metrics.MeterProvider | None
    ) -> None:
        self._private: list[Any] = []
        own_tracing = own_metering = False
        if tracing is None:
            tracing = trace.get_tracer_provider()
            own_tracing = isinstance(tracing, trace.ProxyTracerProvider) and _can_export("TRACES")
        if metering is None:
            metering = metrics.get_meter_provider()
            # The API doesn't export the class of its stand-in.
            is_unset = type(metering).__name__ == "_ProxyMeterProvider"
            own_metering = is_unset and _can_export("METRICS")
        # Only now, so that a refusal leaves no exporter's thread behind.
        if own_tracing:
            self._private.append(tracing := _otlp_tracing())
        if own_metering:
            self._private.append(metering := _otlp_metering())
        self.tracer = tracing.get_tracer("outlay")
        self.metrics = Metrics(metering.get_meter("outlay"))

    async def aclose(self) -> None:
        # An exporter retries for many seconds and ignores timeouts, so it is left behind.
        flushes = [threading.Thread(target=each.shutdown, daemon=True) for each in self._private]
        for flush in flushes:
            flush.start()
        give_up = anyio.current_time() + _FLUSH_SECONDS
        for flush in flushes:
            await anyio.to_thread.run_sync(flush.join, max(give_up - anyio.current_time(), 0))


def _can_export(signal: str) -> bool:
    """As `exports`, but a protocol that the exporter would silently ignore is refused."""
    if not exports(signal) or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    variables = f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
    stated = {name: value for name in variables if (value := os.environ.get(name, "").strip())}
    name, protocol = next(iter(stated.items()), ("", _PROTOCOL))
    if protocol.lower() != _PROTOCOL:
        raise UsageError(
            f"{name} is {protocol!r:.40}, but Outlay exports only {_PROTOCOL}. Set it to that, with"
            " the collector's HTTP port (usually 4318) in the endpoint, or set"
            f" OTEL_{signal}_EXPORTER=none."
        )
    return True


def _resource() -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    return Resource.create({"service.name": "outlay"}).merge(OTELResourceDetector().detect())


def _otlp_tracing() -> trace.TracerProvider:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    def unless_set(variable: str, value: int) -> int | None:
        return None if variable in os.environ else value

    provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
    processor = BatchSpanProcessor(
        OTLPSpanExporter(),
        max_queue_size=unless_set("OTEL_BSP_MAX_QUEUE_SIZE", _QUEUED_SPANS),
        schedule_delay_millis=unless_set("OTEL_BSP_SCHEDULE_DELAY", _EXPORT_EVERY_MS),
    )
    provider.add_span_processor(processor)
    return provider


def _otlp_metering() -> metrics.MeterProvider:
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    reader = PeriodicExportingMetricReader(OTLPMetricExporter())
    return MeterProvider([reader], _resource(), shutdown_on_exit=False)
