# docker build --target cpu -t hvd-rl:cpu .
# docker build --target gpu -t hvd-rl:gpu .
# Any Debian or Ubuntu whose python3 is 3.11 to 3.13 serves as a base. See docs/docker.md.
ARG CPU_BASE=debian:bookworm-slim
ARG GPU_BUILD_BASE=nvidia/cuda:12.9.1-devel-ubuntu24.04
ARG GPU_BASE=nvidia/cuda:12.9.1-base-ubuntu24.04
ARG EXTRAS=atari,minatar

FROM ${GPU_BUILD_BASE} AS gpu-build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-venv
COPY . /source
ARG EXTRAS
ARG GPU_REDUCTION=--nccl
# CUDA's libraries come from pip, at the versions that TensorFlow asks for, so the final base needs none.
RUN --mount=type=cache,target=/root/.cache \
    python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install "/source[gpu${EXTRAS:+,$EXTRAS}]" \
    && /opt/venv/bin/hvd-rl install-horovod --no-mpi "$GPU_REDUCTION" \
    && /opt/venv/bin/pip uninstall --yes cmake

FROM ${GPU_BASE} AS gpu
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --non-unique --uid 1000 trainer && install -d -o trainer /app/runs
COPY --from=gpu-build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp
USER trainer
WORKDIR /app
VOLUME /app/runs
ENTRYPOINT ["tini", "-s", "--"]
CMD ["horovodrun", "-np", "2", "hvd-rl", "train", "cartpole", "--run", "runs/demo"]

FROM ${CPU_BASE} AS cpu-build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates g++ make python3-venv
COPY . /source
ARG EXTRAS
# The cache keeps pip's downloads and the Horovod wheel, so a change to the source compiles nothing.
RUN --mount=type=cache,target=/root/.cache \
    python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install "/source${EXTRAS:+[$EXTRAS]}" \
    && /opt/venv/bin/hvd-rl install-horovod --no-mpi --no-nccl \
    && /opt/venv/bin/pip uninstall --yes cmake

# Last, so that it is the default target.
FROM ${CPU_BASE} AS cpu
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --non-unique --uid 1000 trainer && install -d -o trainer /app/runs
COPY --from=cpu-build /opt/venv /opt/venv
# Keras and horovodrun write under HOME, and /tmp takes that from any `docker run --user`.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp
USER trainer
WORKDIR /app
VOLUME /app/runs
ENTRYPOINT ["tini", "-s", "--"]
CMD ["horovodrun", "-np", "2", "hvd-rl", "train", "cartpole", "--run", "runs/demo"]
