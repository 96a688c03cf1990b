name: outlay

services:
  outlay:
    build:
      context: ../..
      dockerfile: examples/compose/Dockerfile
    init: true
    environment:
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:?Set ANTHROPIC_API_KEY}
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces
      # For links, so it is Jaeger's address as your browser sees it.
      OUTLAY_JAEGER_URL: http://localhost:16686
    ports:
      - "127.0.0.1:8765:8765"
    volumes:
      - state:/data
    # Longer than --drain, so that unfinished runs are parked and not killed.
    stop_grace_period: 45s
    restart: unless-stopped
    depends_on:
      - jaeger

  jaeger:
    image: jaegertracing/jaeger:2.19.0
    ports:
      - "127.0.0.1:16686:16686"

volumes:
  state:
