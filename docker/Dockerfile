# From the top of the source tree:
#   docker build -f docker/Dockerfile -t gannet .
#   docker run --gpus all -p 8080:8080 -v gannet-models:/data gannet --model ID
# The host needs NVIDIA driver 580 or later. Without --gpus, the same image serves on the CPU.

FROM debian:12-slim AS build
WORKDIR /src
COPY scripts/install-packages.sh scripts/fetch-cuda.sh scripts/
RUN scripts/install-packages.sh build && scripts/fetch-cuda.sh /opt/cuda
COPY . .
ARG CUDA_ARCH="80 90a"
RUN make -j"$(nproc)" NVCC=/opt/cuda/bin/nvcc CUDA_ARCH="$CUDA_ARCH"

FROM debian:12-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libcjson1 libcurl4 libjemalloc2 \
        libmicrohttpd12 libpcre2-8-0 libstdc++6 libutf8proc2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --home-dir /data --create-home gannet
# The binary's RUNPATH names this folder. NVIDIA's container toolkit mounts the driver's libraries.
COPY --from=build /opt/cuda/lib/libcublasLt.so.13 /opt/cuda/lib/
COPY --from=build /opt/cuda/notices /opt/cuda/notices
COPY --from=build /src/build/gannet /usr/local/bin/
ENV GANNET_HOST=0.0.0.0 HF_HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER gannet
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["gannet"]
