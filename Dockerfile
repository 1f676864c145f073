# Targets: `slim` has no torch, and `full` has it. The base needs Python 3.11 or newer, and uv, pip or apt.
# In both the source comes last, so that a change to it installs no library again.
ARG BASE_IMAGE=python:3.13-slim-trixie

FROM ${BASE_IMAGE} AS empty
# USER is for libraries that would look the user up in /etc/passwd, where Compose's choice has no entry.
ENV PATH=/opt/rollmesh/bin:$PATH VIRTUAL_ENV=/opt/rollmesh HOME=/home/rollmesh USER=rollmesh \
    XDG_CONFIG_HOME=/token HF_HOME=/models \
    UV_CONSTRAINT=/opt/source/constraints.txt UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
COPY constraints.txt /opt/source/
# What the base image has installed stays visible, for the user's own environments.
RUN set -e; \
    command -v uv || python3 -m pip --version || { \
        apt-get update; apt-get install -y --no-install-recommends python3-pip; rm -rf /var/lib/apt/lists/*; }; \
    command -v uv || python3 -m pip install --no-cache-dir --break-system-packages --constraint $UV_CONSTRAINT uv; \
    uv venv --system-site-packages --python "$(command -v python3)" /opt/rollmesh; \
    install -d -m 1777 /home/rollmesh /token /models /results /weights

FROM empty AS slim
COPY pyproject.toml /opt/source/
RUN uv pip install --requirements /opt/source/pyproject.toml
ARG EXTRAS=math,search,tokenizer
# The sandbox server also needs Docker's command line. Before Debian 13, that comes with the engine.
RUN set -e; \
    uv pip install --requirements /opt/source/pyproject.toml ${EXTRAS:+--extra $EXTRAS}; \
    case ",$EXTRAS," in *,docker,*) command -v docker || { \
        apt-get update; \
        apt-get install -y --no-install-recommends docker-cli docker-buildx docker-compose \
            || apt-get install -y --no-install-recommends docker.io docker-compose; \
        rm -rf /var/lib/apt/lists/*; };; esac
COPY . /opt/source
RUN uv pip install --no-deps /opt/source
USER 1000:1000

FROM empty AS full
RUN uv pip install torch
# Triton and torch.compile build Python modules as they run.
RUN set -e; \
    headers=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))'); \
    missing=$(command -v g++ >/dev/null || echo g++; test -e "$headers/Python.h" || echo libpython3-dev); \
    test -z "$missing" || { \
        apt-get update; apt-get install -y --no-install-recommends $missing; rm -rf /var/lib/apt/lists/*; }
# Where some Kubernetes clusters mount NVIDIA's driver.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
COPY pyproject.toml /opt/source/
RUN uv pip install --requirements /opt/source/pyproject.toml --extra local
ARG EXTRAS=math,search,lora,hub
# Without BuildKit, Docker builds `slim` on its way here. Extras that only this stage reads keep torch out of that one.
ARG FULL_EXTRAS=$EXTRAS
# KubeRay probes a node and submits its job through Ray's dashboard.
RUN set -e; \
    uv pip install --requirements /opt/source/pyproject.toml ${FULL_EXTRAS:+--extra $FULL_EXTRAS}; \
    case ",$FULL_EXTRAS," in *,ray,*) uv pip install "ray[default]";; esac
COPY . /opt/source
RUN uv pip install --no-deps /opt/source
USER 1000:1000
