name: outlay

services:
  outlay:
    build:
      context: ../..
      dockerfile: examples/compose/Dockerfile
    deploy:
      replicas: 3
    init: true
    environment:
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:?Set ANTHROPIC_API_KEY}
      OUTLAY_JOURNAL: postgresql://outlay@postgres/outlay
      PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces
      # For links, so it is Jaeger's address as your browser sees it.
      OUTLAY_JAEGER_URL: http://localhost:16686
    volumes:
      - state:/data
    # Longer than --drain, so that unfinished runs are parked and not killed.
    stop_grace_period: 45s
    restart: unless-stopped
    depends_on:
      postgres:
        condition: service_healthy
      jaeger:
        condition: service_started

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: outlay
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
    volumes:
      - journal:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "outlay"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  proxy:
    image: caddy:2
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
    ports:
      - "127.0.0.1:8765:8765"
    restart: unless-stopped

  jaeger:
    image: jaegertracing/jaeger:2.19.0
    ports:
      - "127.0.0.1:16686:16686"

volumes:
  journal:
  state:
