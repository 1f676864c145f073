# Targets: `slim` has no torch, and `full` has it. The base needs Python 3.11 or newer, with venv or else apt.
ARG BASE_IMAGE=python:3.13-slim-trixie

FROM ${BASE_IMAGE} AS libraries
# Libraries that the base image has stay visible, for the user's own environments.
RUN venv="python3 -m venv --clear --system-site-packages /opt/rollmesh"; $venv >/dev/null || { \
        apt-get update && apt-get install -y --no-install-recommends python3-venv ca-certificates \
        && rm -rf /var/lib/apt/lists/* && $venv; }
# Compose may choose another user, who has no entry in /etc/passwd.
RUN install -d -m 1777 /home/rollmesh /token /models /results
ENV PATH=/opt/rollmesh/bin:$PATH VIRTUAL_ENV=/opt/rollmesh HOME=/home/rollmesh USER=rollmesh \
    XDG_CONFIG_HOME=/token HF_HOME=/models \
    UV_CONSTRAINT=/opt/source/constraints.txt UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
COPY pyproject.toml constraints.txt /opt/source/
RUN pip install --no-cache-dir --constraint $UV_CONSTRAINT uv \
    && uv pip install --requirements /opt/source/pyproject.toml

# Copied in last, so that a change to the source installs no library again.
FROM libraries AS package
COPY . /opt/source
RUN uv pip install --no-deps --prefix /package /opt/source

FROM libraries AS slim
ARG EXTRAS=math,search,tokenizer
RUN uv pip install --requirements /opt/source/pyproject.toml ${EXTRAS:+--extra $EXTRAS}
# The sandbox server also needs Docker's command line. Before Debian 13, that comes with the engine.
RUN case ",$EXTRAS," in *,docker,*) command -v docker || { apt-get update \
        && { apt-get install -y --no-install-recommends docker-cli docker-buildx docker-compose \
            || apt-get install -y --no-install-recommends docker.io docker-compose; } \
        && rm -rf /var/lib/apt/lists/*; };; esac
COPY --from=package /package /opt/rollmesh
USER 1000:1000
WORKDIR /home/rollmesh
CMD ["ng_serve", "--help"]

FROM libraries AS full
RUN uv pip install --requirements /opt/source/pyproject.toml --extra local
ARG EXTRAS=math,search,lora,hub
RUN uv pip install --requirements /opt/source/pyproject.toml ${EXTRAS:+--extra $EXTRAS}
COPY --from=package /package /opt/rollmesh
USER 1000:1000
WORKDIR /home/rollmesh
CMD ["ng_serve", "--help"]
