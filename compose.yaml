# Written by ng_compose, which replaces this file. Put changes of your own in an override file.
services:
  mesh_config:
    build:
      context: .
      target: slim
      args: ['BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}', EXTRAS=hub, HTTP_PROXY, HTTPS_PROXY, NO_PROXY]
    entrypoint:
    - python3
    - -P
    - -m
    - ng_cli.compose.config_service
    - /run/brief
    - +config_paths=[configs/containers.yaml]
    - +head_server={host:0.0.0.0,port:11000,url:http://head_server:11000,gateway:true}
    - +policy_model={host:0.0.0.0,port:11001,public_url:[http://policy_model:11001]}
    - +math={host:0.0.0.0,port:11002,public_url:[http://math:11002]}
    - +math_agent={host:0.0.0.0,port:11003,public_url:[http://math_agent:11003]}
    - +judge_model={host:0.0.0.0,port:11004,public_url:[http://judge_model:11004]}
    - +trainer={host:0.0.0.0,port:11005,public_url:[http://trainer:11005]}
    - +output_dir="/results"
    - +trainer.output_dir="/results/training/trial"
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    environment:
    - HTTP_PROXY
    - HTTPS_PROXY
    - NO_PROXY
    - http_proxy
    - https_proxy
    - no_proxy
    - SSL_CERT_FILE
    - HF_ENDPOINT
    - HF_HUB_OFFLINE
    - HF_HUB_DISABLE_XET
    - HF_HUB_DOWNLOAD_TIMEOUT
    - HF_HUB_ETAG_TIMEOUT
    - HF_TOKEN
    - OPENAI_API_KEY
    - OPENAI_BASE_URL
    - ANTHROPIC_API_KEY
    - ANTHROPIC_BASE_URL
    - TINKER_API_KEY
    - TINKER_BASE_URL
    - TAVILY_API_KEY
    - DEV_NODE_URL
    - DEV_NODE_TOKEN
    volumes:
    - head_server_brief:/run/brief/head_server
    - policy_model_brief:/run/brief/policy_model
    - math_brief:/run/brief/math
    - math_agent_brief:/run/brief/math_agent
    - judge_model_brief:/run/brief/judge_model
    - trainer_brief:/run/brief/trainer
    - models:/models:ro
    - ${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro
    - type: bind
      source: .
      target: /work
      read_only: true
    secrets: [env.yaml]
    extra_hosts: ['host.docker.internal:host-gateway']
  head_server:
    build:
      context: .
      target: slim
      args: ['BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}', EXTRAS=, HTTP_PROXY, HTTPS_PROXY, NO_PROXY]
    entrypoint: [python3, -P, -m, ng_cli.compose.server_service, /run/brief]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    depends_on: [mesh_config]
    labels:
      rollmesh.arguments: 9914117fef59a511
    environment:
    - HTTP_PROXY
    - HTTPS_PROXY
    - NO_PROXY
    - http_proxy
    - https_proxy
    - no_proxy
    - SSL_CERT_FILE
    - HF_ENDPOINT
    - HF_HUB_OFFLINE
    - HF_HUB_DISABLE_XET
    - HF_HUB_DOWNLOAD_TIMEOUT
    - HF_HUB_ETAG_TIMEOUT
    - NG_MESH_TOKEN
    volumes:
    - head_server_brief:/run/brief:ro
    - token:/token
    - ${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro
    extra_hosts: ['host.docker.internal:host-gateway']
    healthcheck:
      test:
      - CMD
      - python3
      - -Sc
      - import http.client as h; c = h.HTTPConnection("127.0.0.1", 11000); c.request("GET", "/health"); assert c.getresponse().status == 200
      interval: 10s
      timeout: 10s
      start_period: 1800s
    ports: ['127.0.0.1:11000:11000']
  policy_model:
    build:
      context: .
      target: full
      args:
      - BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}
      - EXTRAS=
      - FULL_EXTRAS=local
      - HTTP_PROXY
      - HTTPS_PROXY
      - NO_PROXY
    entrypoint: [python3, -P, -m, ng_cli.compose.server_service, /run/brief]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    depends_on: [mesh_config]
    labels:
      rollmesh.arguments: 9914117fef59a511
    environment:
    - HTTP_PROXY
    - HTTPS_PROXY
    - NO_PROXY
    - http_proxy
    - https_proxy
    - no_proxy
    - SSL_CERT_FILE
    - HF_ENDPOINT
    - HF_HUB_OFFLINE
    - HF_HUB_DISABLE_XET
    - HF_HUB_DOWNLOAD_TIMEOUT
    - HF_HUB_ETAG_TIMEOUT
    - NG_MESH_TOKEN
    - HF_TOKEN
    volumes:
    - policy_model_brief:/run/brief:ro
    - token:/token
    - ${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro
    - models:/models
    extra_hosts: ['host.docker.internal:host-gateway']
    healthcheck:
      test:
      - CMD
      - python3
      - -Sc
      - import http.client as h; c = h.HTTPConnection("127.0.0.1", 11001); c.request("GET", "/health"); assert c.getresponse().status == 200
      interval: 10s
      timeout: 10s
      start_period: 1800s
  math:
    build:
      context: .
      target: slim
      args: ['BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}', EXTRAS=math, HTTP_PROXY, HTTPS_PROXY, NO_PROXY]
    entrypoint: [python3, -P, -m, ng_cli.compose.server_service, /run/brief]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    depends_on: [mesh_config]
    labels:
      rollmesh.arguments: 9914117fef59a511
    environment:
    - HTTP_PROXY
    - HTTPS_PROXY
    - NO_PROXY
    - http_proxy
    - https_proxy
    - no_proxy
    - SSL_CERT_FILE
    - HF_ENDPOINT
    - HF_HUB_OFFLINE
    - HF_HUB_DISABLE_XET
    - HF_HUB_DOWNLOAD_TIMEOUT
    - HF_HUB_ETAG_TIMEOUT
    - NG_MESH_TOKEN
    volumes: ['math_brief:/run/brief:ro', 'token:/token', '${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro']
    extra_hosts: ['host.docker.internal:host-gateway']
    healthcheck:
      test:
      - CMD
      - python3
      - -Sc
      - import http.client as h; c = h.HTTPConnection("127.0.0.1", 11002); c.request("GET", "/health"); assert c.getresponse().status == 200
      interval: 10s
      timeout: 10s
      start_period: 1800s
  math_agent:
    build:
      context: .
      target: slim
      args: ['BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}', EXTRAS=, HTTP_PROXY, HTTPS_PROXY, NO_PROXY]
    entrypoint: [python3, -P, -m, ng_cli.compose.server_service, /run/brief]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    depends_on: [mesh_config]
    labels:
      rollmesh.arguments: 9914117fef59a511
    environment:
    - HTTP_PROXY
    - HTTPS_PROXY
    - NO_PROXY
    - http_proxy
    - https_proxy
    - no_proxy
    - SSL_CERT_FILE
    - HF_ENDPOINT
    - HF_HUB_OFFLINE
    - HF_HUB_DISABLE_XET
    - HF_HUB_DOWNLOAD_TIMEOUT
    - HF_HUB_ETAG_TIMEOUT
    - NG_MESH_TOKEN
    volumes:
    - math_agent_brief:/run/brief:ro
    - token:/token
    - ${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro
    extra_hosts: ['host.docker.internal:host-gateway']
    healthcheck:
      test:
      - CMD
      - python3
      - -Sc
      - import http.client as h; c = h.HTTPConnection("127.0.0.1", 11003); c.request("GET", "/health"); assert c.getresponse().status == 200
      interval: 10s
      timeout: 10s
      start_period: 1800s
    ports: ['127.0.0.1:11003:11003']
  judge_model:
    build:
      context: .
      target: slim
      args: ['BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}', EXTRAS=, HTTP_PROXY, HTTPS_PROXY, NO_PROXY]
    entrypoint: [python3, -P, -m, ng_cli.compose.server_service, /run/brief]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    depends_on: [mesh_config]
    labels:
      rollmesh.arguments: 9914117fef59a511
    environment:
    - HTTP_PROXY
    - HTTPS_PROXY
    - NO_PROXY
    - http_proxy
    - https_proxy
    - no_proxy
    - SSL_CERT_FILE
    - HF_ENDPOINT
    - HF_HUB_OFFLINE
    - HF_HUB_DISABLE_XET
    - HF_HUB_DOWNLOAD_TIMEOUT
    - HF_HUB_ETAG_TIMEOUT
    - NG_MESH_TOKEN
    volumes:
    - judge_model_brief:/run/brief:ro
    - token:/token
    - ${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro
    extra_hosts: ['host.docker.internal:host-gateway']
    healthcheck:
      test:
      - CMD
      - python3
      - -Sc
      - import http.client as h; c = h.HTTPConnection("127.0.0.1", 11004); c.request("GET", "/health"); assert c.getresponse().status == 200
      interval: 10s
      timeout: 10s
      start_period: 1800s
  trainer:
    build:
      context: .
      target: full
      args:
      - BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}
      - EXTRAS=
      - FULL_EXTRAS=hub,local
      - HTTP_PROXY
      - HTTPS_PROXY
      - NO_PROXY
    entrypoint: [python3, -P, -m, ng_cli.compose.server_service, /run/brief]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: on-failure:3
    working_dir: /work
    dns_search: .
    depends_on: [mesh_config]
    labels:
      rollmesh.arguments: 9914117fef59a511
    environment:
    - HTTP_PROXY
    - HTTPS_PROXY
    - NO_PROXY
    - http_proxy
    - https_proxy
    - no_proxy
    - SSL_CERT_FILE
    - HF_ENDPOINT
    - HF_HUB_OFFLINE
    - HF_HUB_DISABLE_XET
    - HF_HUB_DOWNLOAD_TIMEOUT
    - HF_HUB_ETAG_TIMEOUT
    - NG_MESH_TOKEN
    - HF_TOKEN
    - WANDB_API_KEY
    - WANDB_BASE_URL
    - SWANLAB_API_KEY
    volumes:
    - trainer_brief:/run/brief:ro
    - token:/token
    - ${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro
    - type: bind
      source: ./resources_servers/library_judge_math/data/example.jsonl
      target: /work/resources_servers/library_judge_math/data/example.jsonl
      read_only: true
    - models:/models
    - results:/results
    extra_hosts: ['host.docker.internal:host-gateway']
    healthcheck:
      test:
      - CMD
      - python3
      - -Sc
      - import http.client as h; c = h.HTTPConnection("127.0.0.1", 11005); c.request("GET", "/health"); assert c.getresponse().status == 200
      interval: 10s
      timeout: 10s
      start_period: 1800s
    profiles: [train]
    stop_grace_period: 10m
volumes:
  token: {}
  models: {}
  results: {}
  head_server_brief: &id001
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: mode=1777,size=64k
  policy_model_brief: *id001
  math_brief: *id001
  math_agent_brief: *id001
  judge_model_brief: *id001
  trainer_brief: *id001
secrets:
  env.yaml:
    file: ${NG_ENV_FILE:-/dev/null}
