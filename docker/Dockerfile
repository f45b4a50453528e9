# From the top of the source tree:
#   docker build -f docker/Dockerfile -t gannet .
#   docker build -f docker/Dockerfile -t gannet:cpu --target cpu .
#   docker run --gpus all --stop-timeout 150 -p 127.0.0.1:8080:8080 -v gannet-models:/data \
#       gannet --model ID
# The host needs NVIDIA driver 580 or later. Without --gpus, the same image serves on the CPU.

FROM debian:12-slim AS tools
WORKDIR /src
COPY scripts/install-packages.sh scripts/
RUN scripts/install-packages.sh build

FROM debian:12-slim AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libcjson1 libcurl4 libjemalloc2 \
        libmicrohttpd12 libnettle8 libpcre2-8-0 libstdc++6 libutf8proc2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --home-dir /data --create-home gannet \
    && ln -s gannet /usr/local/bin/vllm
ENV GANNET_HOST=0.0.0.0 HF_HOME=/data
# Kubernetes can check runAsNonRoot only against a number.
USER 1000:1000
VOLUME /data
# One port, since a proxy that reads it, such as Traefik, would take the wrong one of two.
# -p publishes any other, such as the 8000 of a vLLM command line.
EXPOSE 8080
# The probe sees the container's variables but not its flags, so move the port with GANNET_PORT.
# The start period leaves time for a download.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD ["sh", "-c", "gannet --probe || gannet serve --probe"]
ENTRYPOINT ["gannet"]

FROM tools AS build-cpu
COPY . .
RUN make -j"$(nproc)" install DESTDIR=/out NVCC=

FROM runtime AS cpu
COPY --from=build-cpu /out/usr/local/bin /usr/local/bin

FROM tools AS build-cuda
COPY scripts/fetch-cuda.sh scripts/
RUN scripts/fetch-cuda.sh /opt/cuda
COPY . .
ARG CUDA_ARCH="80 90a"
RUN make -j"$(nproc)" install DESTDIR=/out NVCC=/opt/cuda/bin/nvcc CUDA_ARCH="$CUDA_ARCH"

FROM runtime AS cuda
COPY --from=build-cuda /out/usr/local/bin /usr/local/bin
# NVIDIA's container toolkit mounts the driver's libraries.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
