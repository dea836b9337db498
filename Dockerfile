# A training image for SageMaker and for Kubeflow's MPIJob. See docs/clusters.md.
#
#   docker build --target cpu --build-arg STACK=tf1.15 --tag din-parallel:cpu .
#   docker build --target gpu --build-arg STACK=tf2.15 --tag din-parallel:gpu .

ARG STACK=tf2.15
# Either may name an image of your own instead, based on Debian or Ubuntu.
ARG CPU_BASE=cpu-${STACK}
ARG GPU_BASE=gpu-${STACK}

FROM python:3.7-slim-bookworm AS cpu-tf1.15
FROM python:3.11-slim-bookworm AS cpu-tf2.15
FROM python:3.11-slim-bookworm AS cpu-tf2.21

# These give nvcc. TensorFlow brings the cuDNN and NCCL that it was built with.
FROM nvidia/cuda:12.2.2-devel-ubuntu22.04 AS gpu-tf2.15
FROM nvidia/cuda:12.5.1-devel-ubuntu22.04 AS gpu-tf2.21
# NVIDIA has withdrawn its CUDA 10.0 images, so on this base install.sh asks for GPU_BASE.
FROM cpu-tf1.15 AS gpu-tf1.15

# hadolint ignore=DL3006
FROM ${GPU_BASE} AS gpu
COPY scripts/image/prepare-system.sh /tmp/
RUN bash /tmp/prepare-system.sh
COPY . /opt/din-parallel
ARG STACK
RUN bash /opt/din-parallel/scripts/image/install.sh "$STACK" gpu /opt/venv
ENV PATH=/opt/venv/bin:$PATH LANG=C.UTF-8 PYTHONUNBUFFERED=1
WORKDIR /workspace
ENTRYPOINT ["bash", "/opt/din-parallel/scripts/image/entrypoint.sh"]
CMD ["din-parallel", "doctor"]

# Last, so that it is the default.
# hadolint ignore=DL3006
FROM ${CPU_BASE} AS cpu
COPY scripts/image/prepare-system.sh /tmp/
RUN bash /tmp/prepare-system.sh
COPY . /opt/din-parallel
ARG STACK
RUN bash /opt/din-parallel/scripts/image/install.sh "$STACK" cpu /opt/venv
ENV PATH=/opt/venv/bin:$PATH LANG=C.UTF-8 PYTHONUNBUFFERED=1
WORKDIR /workspace
ENTRYPOINT ["bash", "/opt/din-parallel/scripts/image/entrypoint.sh"]
CMD ["din-parallel", "doctor"]
