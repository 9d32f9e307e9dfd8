# See docs/operations.md. The passwords go into URLs, so make them of letters and digits.
name: handrail

x-handrail: &handrail
  build: {context: ., dockerfile: infra/Dockerfile}
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on: [rabbitmq, redis]
  volumes:
    - ${HANDRAIL_PROJECT:?the directory that holds handrail.yaml}:/project:ro
  env_file:
    - {path: "${HANDRAIL_PROJECT}/.env", required: false}
  environment:
    HANDRAIL_AMQP_URL: amqp://handrail:${RABBITMQ_PASSWORD}@rabbitmq/
    HANDRAIL_REDIS_URL: redis://:${REDIS_PASSWORD}@redis/

services:
  intake:
    <<: *handrail
    command: [intake, --host, 0.0.0.0]
    ports: ["127.0.0.1:7400:7400"]

  worker:
    <<: *handrail
    command: [worker]

  intervention:
    <<: *handrail
    command: [intervention, --host, 0.0.0.0]
    ports: ["127.0.0.1:7401:7401"]

  rabbitmq:
    image: rabbitmq:4.2
    hostname: rabbitmq  # Its data belongs to its name.
    restart: unless-stopped
    environment:
      RABBITMQ_DEFAULT_USER: handrail
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?choose one}
    ports: ["127.0.0.1:5672:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, /etc/redis.conf, --requirepass, "${REDIS_PASSWORD:?choose one}"]
    volumes: ["redis:/data", "./infra/redis.conf:/etc/redis.conf:ro"]

volumes:
  rabbitmq:
  redis:
