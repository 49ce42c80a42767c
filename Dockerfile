# docker build --target relay --tag chat-worker:relay .    No torch: a gateway, or a worker for a model server
# docker build --target cuda  --tag chat-worker:cuda  .    The local engine, one worker for each GPU

FROM python:3.11-slim-bookworm AS wheel
# g++ compiles the native CPU kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src


FROM python:3.11-slim-bookworm AS base
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --home-dir /data worker \
    && install --directory --owner worker --group worker /data
RUN python -m venv /opt/venv
COPY constraints.txt /opt/constraints.txt
# Open-Assistant's own services take the ports from 8000 to 8002.
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HF_HOME=/data \
    CHAT_WORKER_HOST=0.0.0.0 \
    CHAT_WORKER_PORT=8080
WORKDIR /app
VOLUME /data
EXPOSE 8080
# http.client, unlike urllib, does not send the probe to HTTP_PROXY.
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s --retries=4 CMD ["python", "-Ic", \
    "import http.client, os; probe = http.client.HTTPConnection('127.0.0.1', int(os.environ['CHAT_WORKER_PORT']), timeout=8); probe.request('GET', '/health'); exit(probe.getresponse().status != 200)"]
# As process 1, Python would miss a SIGTERM that comes during its imports, and would reap no tool's orphans.
ENTRYPOINT ["tini", "--", "chat-worker"]
CMD ["run"]


# torch's wheels bring the CUDA libraries, and the container runtime brings the driver.
FROM base AS cuda
# Triton, which torch uses for some GPU operations, compiles C at run time. gcc also brings OpenMP for our kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# One of PyTorch's own indexes, for a build of torch for CPUs or for another version of CUDA.
ARG TORCH_INDEX=""
# A layer of its own, so that a change to our code moves megabytes and not gigabytes.
RUN pip install --no-cache-dir --constraint /opt/constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir --constraint /opt/constraints.txt "$(echo /wheels/*.whl)[local,quantize,mcp,otel]"
ENV CHAT_WORKER_PER_GPU=true \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001


FROM base AS relay
ARG EXTRAS=mcp,otel
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir --constraint /opt/constraints.txt "$(echo /wheels/*.whl)${EXTRAS:+[$EXTRAS]}"
USER 10001:10001
