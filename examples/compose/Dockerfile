FROM python:3.13-slim

COPY pyproject.toml README.md /src/
COPY protocol /src/protocol
COPY workers /src/workers
COPY supervisor /src/supervisor
RUN pip install --no-cache-dir "/src[postgres,serve]" \
    && useradd --create-home outlay \
    && install -d -o outlay -m 700 /data

USER outlay
ENV OUTLAY_HOME=/data
EXPOSE 8765
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8765/health')"]
CMD ["outlay", "serve", "--host", "0.0.0.0"]
