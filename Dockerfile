# docker build --target cpu -t hvd-rl:cpu .     The other targets are gpu, mpi and sagemaker.
# Debian 12 and Ubuntu 24.04 suit every target as a base, and Debian 13 only cpu. See docs/clusters.md.
ARG CPU_BASE=debian:bookworm-slim
ARG GPU_BASE=${CPU_BASE}
ARG BASE=${GPU_BASE}
ARG GPU_BUILD_BASE=nvidia/cuda:12.9.1-devel-ubuntu24.04
ARG DEVICE=gpu
ARG EXTRAS=atari,minatar,s3

FROM ${BASE} AS base
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --non-unique --uid 1000 trainer && install -d -o trainer /app/runs
# Keras and horovodrun write under HOME, and /tmp takes that from any `docker run --user`.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp
USER trainer
WORKDIR /app
VOLUME /app/runs
ENTRYPOINT ["tini", "-s", "--", "hvd-rl", "supervise"]
CMD ["horovodrun", "-np", "2", "hvd-rl", "train", "cartpole", "--run", "runs/demo"]

FROM base AS cpu-base

# CUDA's libraries come from pip, at the versions that TensorFlow asks for, and the driver from the host.
FROM base AS gpu-base
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/opt/venv/cudart

# The cache keeps pip's downloads and the Horovod wheels, so a change to the source compiles nothing.
FROM base AS cpu-tools
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make python3-venv
COPY . /source
ARG EXTRAS
ENV HOME=/root REDUCTION=--no-nccl
# pip heeds only the bounds of what one call names, so every later call names these again.
ENV PACKAGE=/source${EXTRAS:+[$EXTRAS]}
RUN --mount=type=cache,target=/root/.cache python3 -m venv /opt/venv && pip install "$PACKAGE"

FROM ${GPU_BUILD_BASE} AS cuda

FROM cpu-tools AS gpu-tools
COPY --from=cuda /usr/local/cuda/ /usr/local/cuda/
ARG EXTRAS
ARG GPU_REDUCTION=--nccl
ENV REDUCTION=$GPU_REDUCTION LD_LIBRARY_PATH=/opt/venv/cudart
ENV PACKAGE=/source[gpu${EXTRAS:+,$EXTRAS}]
RUN [ "$REDUCTION" != --nccl ] || /usr/local/cuda/bin/nvcc -x cu -c /dev/null -o /dev/null \
    || { echo "error: CUDA's compiler does not work on this BASE. Use Debian 12 or Ubuntu 24.04." >&2; exit 2; }
RUN --mount=type=cache,target=/root/.cache pip install "$PACKAGE" \
    && ln -s /opt/venv/lib/python3*/site-packages/nvidia/cuda_runtime/lib /opt/venv/cudart

FROM cpu-tools AS cpu-build
RUN --mount=type=cache,target=/root/.cache hvd-rl install-horovod --no-mpi "$REDUCTION" && pip uninstall --yes cmake

FROM gpu-tools AS gpu-build
RUN --mount=type=cache,target=/root/.cache hvd-rl install-horovod --no-mpi "$REDUCTION" && pip uninstall --yes cmake

FROM ${DEVICE}-tools AS mpi-build
RUN apt-get install --yes --no-install-recommends libopenmpi-dev openmpi-bin python3-dev
RUN command -v orted \
    || { echo "error: SageMaker and the MPIJob need Open MPI 4. Use Debian 12 or Ubuntu 24.04 as BASE." >&2; exit 2; }
RUN --mount=type=cache,target=/root/.cache pip install "$PACKAGE" mpi4py sagemaker-training \
    && hvd-rl install-horovod --mpi "$REDUCTION" && pip uninstall --yes cmake

# The hosts of an MPIJob or of SageMaker log in to each other as root. All have this image's host key, and take no other.
FROM ${DEVICE}-base AS mpi
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends openmpi-bin openssh-server \
    && rm -rf /var/lib/apt/lists/* && mkdir -p /run/sshd \
    && printf '%s\n' 'StrictModes no' 'PasswordAuthentication no' >/etc/ssh/sshd_config.d/mpi.conf \
    && printf '%s\n' 'StrictHostKeyChecking yes' 'UserKnownHostsFile /dev/null' 'LogLevel ERROR' \
        >/etc/ssh/ssh_config.d/mpi.conf \
    && sed 's/^/* /' /etc/ssh/ssh_host_*_key.pub >/etc/ssh/ssh_known_hosts \
    && sed -i '/pam_loginuid/s/required/optional/' /etc/pam.d/sshd
COPY --from=mpi-build /opt/venv /opt/venv
ENV HOME=/root OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# SageMaker hands out no ssh key, so this image holds one. Keep it in a private registry.
FROM mpi AS sagemaker
RUN install -d -m 700 /root/.ssh && ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519 \
    && cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys
COPY scripts/sagemaker/train.py /opt/ml/code/
ENV SAGEMAKER_PROGRAM=train.py
CMD ["train"]

FROM gpu-base AS gpu
COPY --from=gpu-build /opt/venv /opt/venv

# Last, so that it is the default target.
FROM cpu-base AS cpu
COPY --from=cpu-build /opt/venv /opt/venv
