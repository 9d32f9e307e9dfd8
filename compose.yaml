# See docs/reference/deployment.md. The passwords go into URLs, so make them of letters and digits.
name: handrail

x-handrail: &handrail
  build: {context: ., dockerfile: infra/Dockerfile}
  restart: unless-stopped
  stop_grace_period: 60s  # Keep this 15 s above the longest timeout of a tool that writes.
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on: [rabbitmq, redis]
  volumes:
    - &project
      type: bind
      source: ${HANDRAIL_PROJECT:?the directory that holds handrail.yaml}
      target: /project
      read_only: true
  env_file:
    - {path: "${HANDRAIL_PROJECT}/.env", required: false}
  environment:
    HANDRAIL_AMQP_URL: amqp://handrail:${RABBITMQ_PASSWORD}@rabbitmq/
    HANDRAIL_REDIS_URL: redis://:${REDIS_PASSWORD}@redis/

x-probe: &probe "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"

x-tgi: &tgi
  restart: unless-stopped
  shm_size: 1g
  environment: [HF_TOKEN]
  volumes: ["models:/data"]
  networks: {default: {aliases: [tgi]}}
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1/health"]
    start_period: 30m  # The first start downloads the weights.

services:
  intake:
    <<: *handrail
    command: [intake, --host, 0.0.0.0, --port, "7400"]
    healthcheck: {test: [CMD, python, -c, *probe, "http://127.0.0.1:7400/readyz"]}
    ports: ["127.0.0.1:7400:7400"]

  intervention:
    <<: *handrail
    command: [intervention, --host, 0.0.0.0, --port, "7401"]
    healthcheck: {test: [CMD, python, -c, *probe, "http://127.0.0.1:7401/readyz"]}
    ports: ["127.0.0.1:7401:7401"]
    volumes: [*project, "archive:/archive"]

  worker:  # Publishes no port, so that `--scale worker=N` works.
    <<: *handrail
    command: [worker, --host, 0.0.0.0, --port, "7402"]
    healthcheck: {test: [CMD, python, -c, *probe, "http://127.0.0.1:7402/readyz"]}

  rabbitmq:
    image: rabbitmq:4.2
    hostname: rabbitmq  # RabbitMQ stores its data by host name, so the name must not change.
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      RABBITMQ_PASSWORD: ${RABBITMQ_PASSWORD:?choose one for the services}
      SUBMITTER_PASSWORD: ${SUBMITTER_PASSWORD:?choose one for systems that submit tasks}
      APPROVER_PASSWORD: ${APPROVER_PASSWORD:?choose one for systems that intervene}
    ports: ["127.0.0.1:5672:5672"]
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./infra/rabbitmq.conf:/etc/rabbitmq/conf.d/20-handrail.conf:ro

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, /etc/redis.conf, --requirepass, "${REDIS_PASSWORD:?choose one}"]
    volumes: ["redis:/data", "./infra/redis.conf:/etc/redis.conf:ro"]

  tgi-gpu:
    <<: *tgi
    profiles: [tgi-gpu]
    image: ghcr.io/huggingface/text-generation-inference:3.3.7
    command: >-
      --model-id ${TGI_MODEL:-mistralai/Mistral-7B-Instruct-v0.3}
      --max-input-tokens 7168 --max-total-tokens 8192 --usage-stats off
    deploy:
      resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}

  tgi-cpu:
    <<: *tgi
    profiles: [tgi-cpu]
    image: ghcr.io/huggingface/text-generation-inference:3.3.7-intel-cpu
    command: >-
      --model-id ${TGI_MODEL:-Qwen/Qwen2.5-1.5B-Instruct}
      --max-input-tokens 3072 --max-total-tokens 4096 --usage-stats off --cuda-graphs 0

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["prometheus:/prometheus", "./infra/prometheus:/etc/prometheus:ro"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:  # Access is anonymous and read-only, so there is no default admin account.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./infra/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./infra/grafana/dashboards:/etc/grafana/dashboards:ro

  jaeger:  # Takes OTLP at http://jaeger:4318, and keeps traces in memory.
    profiles: [monitoring]
    image: jaegertracing/jaeger:2.15.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]

volumes:
  archive:
  models:
  prometheus:
  rabbitmq:
  redis:
