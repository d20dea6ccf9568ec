# An image that runs `tritium serve`, on NVIDIA GPUs or on the CPU. See docs/deployment.md.
# It needs no CUDA base image: torch's wheels bring CUDA's libraries, and the host's container toolkit the driver.
FROM python:3.12-slim-bookworm

# Inductor, Triton's launchers and the CPU kernels are compiled at start, so the compiler stays in the image.
# tini passes signals on while the model loads, and reaps the processes of ranks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, which a change to tritium's code leaves as it is.
COPY requirements/pinned.txt /tmp/pinned.txt
RUN pip install --no-cache-dir --constraint /tmp/pinned.txt torch

COPY . /tmp/source
RUN pip install --no-cache-dir --constraint /tmp/pinned.txt /tmp/source \
    && rm -rf /tmp/source

RUN useradd --uid 10001 --create-home tritium \
    && install --directory --owner tritium --group tritium /cache /cache/huggingface
ENV XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor
VOLUME /cache
USER 10001
WORKDIR /home/tritium

EXPOSE 30000
ENTRYPOINT ["tini", "--", "tritium", "serve", "--host", "0.0.0.0"]
