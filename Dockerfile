# No CUDA base image is needed: torch's wheels bring the CUDA libraries, and the container runtime the driver.
FROM python:3.12-slim-bookworm

# Triton builds a small launcher with the C compiler. Debian drops old versions, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# torch is gigabytes, so it has a layer that a change of the source leaves alone. constraints.txt pins it.
WORKDIR /source
COPY constraints.txt ./
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && useradd --uid 10001 --create-home latentserve \
    && install --directory --owner latentserve /cache

# Downloads and compiled kernels go to /cache. Some Kubernetes clusters mount the driver in /usr/local/nvidia.
ENV HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/latentserve
EXPOSE 8000
ENTRYPOINT ["latentserve", "serve", "--host", "0.0.0.0"]
