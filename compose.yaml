# Written by ng_compose, which replaces this file. Put changes of your own in an override file.
services:
  head_server:
    build:
      context: .
      target: slim
      args: ['BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}', EXTRAS=, HTTP_PROXY, HTTPS_PROXY, NO_PROXY]
    command: [+server=head_server]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    entrypoint: &id001
    - ng_serve
    - +config_paths=[configs/containers.yaml]
    - +head_server={host:0.0.0.0,port:11000,url:http://head_server:11000,gateway:true}
    - +policy_model={host:0.0.0.0,port:11001,public_url:[http://policy_model:11001]}
    - +math={host:0.0.0.0,port:11002,public_url:[http://math:11002]}
    - +math_agent={host:0.0.0.0,port:11003,public_url:[http://math_agent:11003]}
    - +judge_model={host:0.0.0.0,port:11004,public_url:[http://judge_model:11004]}
    - +trainer={host:0.0.0.0,port:11005,public_url:[http://trainer:11005]}
    - +output_dir="/results"
    - +trainer.output_dir="/results/training/trial"
    environment: &id002
    - HTTP_PROXY
    - HTTPS_PROXY
    - NO_PROXY
    - http_proxy
    - https_proxy
    - no_proxy
    - SSL_CERT_FILE
    - HF_TOKEN
    - HF_ENDPOINT
    - HF_HUB_OFFLINE
    - HF_HUB_DISABLE_XET
    - HF_HUB_DOWNLOAD_TIMEOUT
    - HF_HUB_ETAG_TIMEOUT
    - NG_MESH_TOKEN
    - OPENAI_API_KEY
    - OPENAI_BASE_URL
    - TAVILY_API_KEY
    - DEV_NODE_URL
    - DEV_NODE_TOKEN
    - WANDB_API_KEY
    - WANDB_BASE_URL
    - SWANLAB_API_KEY
    volumes: &id003
    - token:/token
    - models:/models
    - results:/results
    - ${SSL_CERT_FILE:-/dev/null}:${SSL_CERT_FILE:-/run/no_certificates}:ro
    - type: bind
      source: .
      target: /work
      read_only: true
    secrets: &id004 [env.yaml]
    extra_hosts: &id005 ['host.docker.internal:host-gateway']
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
      args: ['BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}', EXTRAS=local, HTTP_PROXY, HTTPS_PROXY, NO_PROXY]
    command: [+server=policy_model]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    entrypoint: *id001
    environment: *id002
    volumes: *id003
    secrets: *id004
    extra_hosts: *id005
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
    command: [+server=math]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    entrypoint: *id001
    environment: *id002
    volumes: *id003
    secrets: *id004
    extra_hosts: *id005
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
    command: [+server=math_agent]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    entrypoint: *id001
    environment: *id002
    volumes: *id003
    secrets: *id004
    extra_hosts: *id005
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
    command: [+server=judge_model]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: unless-stopped
    working_dir: /work
    dns_search: .
    entrypoint: *id001
    environment: *id002
    volumes: *id003
    secrets: *id004
    extra_hosts: *id005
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
      args: ['BASE_IMAGE=${NG_BASE_IMAGE:-python:3.13-slim-trixie}', 'EXTRAS=hub,local', HTTP_PROXY, HTTPS_PROXY, NO_PROXY]
    command: [+server=trainer]
    user: ${NG_USER:-1000:1000}
    init: true
    restart: on-failure:3
    working_dir: /work
    dns_search: .
    entrypoint: *id001
    environment: *id002
    volumes: *id003
    secrets: *id004
    extra_hosts: *id005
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
secrets:
  env.yaml:
    file: ${NG_ENV_FILE:-/dev/null}
