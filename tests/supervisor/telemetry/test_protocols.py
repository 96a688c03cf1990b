"""A protocol that Outlay's own exporters don't speak is refused, and never ignored."""

import pytest
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider

from outlay import UsageError
from outlay.telemetry.providers import Telemetry

GENERAL = "OTEL_EXPORTER_OTLP_PROTOCOL"


@pytest.mark.parametrize("protocol", ["grpc", "http/json"])
@pytest.mark.parametrize("signal", ["", "TRACES_", "METRICS_"])
def test_another_protocol_is_refused_only_where_it_would_be_used(signal, protocol, monkeypatch):
    variable = f"OTEL_EXPORTER_OTLP_{signal}PROTOCOL"
    monkeypatch.setenv(GENERAL, "http/protobuf")
    monkeypatch.setenv(variable, protocol)
    Telemetry(None, None)  # Nothing is to be exported.
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    Telemetry(NoOpTracerProvider(), NoOpMeterProvider())  # The application exports.
    with pytest.raises(UsageError, match=f"{variable} is '{protocol}'.* only http/protobuf"):
        Telemetry(None, None)
