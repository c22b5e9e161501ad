# This image has never been built. The tests replay its steps instead: see docs/container.md.
ARG BASE=pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
FROM ${BASE}

# Triton and torch.compile need a compiler, and the base's Python takes packages only in a virtual environment.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# install.py keeps the base's torch and Triton, and pins the rest.
ARG EXTRAS=datasets,quantize
ENV PATH=/opt/trainwright/.venv/bin:${PATH}
WORKDIR /opt/trainwright
COPY . .
RUN PIP_NO_CACHE_DIR=1 python3 scripts/install.py .venv ".[${EXTRAS}]" \
    && PIP_NO_CACHE_DIR=1 trainwright llama-cpp \
    && python -m compileall -q backend webui assets \
    && chmod -R a+rX . \
    && install -d -m 1777 /runs /cache /data

# Open folders and a USER variable let `docker run --user` name a uid that the image does not know.
ENV TRAINWRIGHT_RUNS=/runs HF_HOME=/cache/huggingface HOME=/cache USER=trainwright \
    TRAINWRIGHT_PUBLIC_URL=http://127.0.0.1:7860
USER 1000:1000
WORKDIR /data
VOLUME ["/runs", "/cache"]
EXPOSE 7860
ENTRYPOINT ["python", "/opt/trainwright/scripts/container_init.py"]
CMD ["trainwright", "ui", "--host", "0.0.0.0", "--port", "7860"]
