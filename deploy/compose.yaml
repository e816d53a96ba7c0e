# A cluster with one node, and a gateway at http://127.0.0.1:7700. Build the image as the Dockerfile says, put the
# passwords that nats-server.conf lists in .env, then: docker compose up -d
#
# Everything listens on this machine's loopback alone. docs/deploy.md has the rest.

x-service: &service
  image: ${SANDKEEP_IMAGE:-sandkeep}
  depends_on: [nats]
  network_mode: host
  restart: always
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Docker's own confinement forbids the namespaces and mounts that a sandbox is made of. `privileged` lifts it. The
# processes still belong to an ordinary user, who has no capability and can gain none.
x-node: &node
  <<: *service
  privileged: true
  # SIGTERM lets a restore finish.
  stop_grace_period: 5m
  tmpfs: [/tmp]
  volumes:
    - node:/var/lib/sandkeep

services:
  nats:
    image: ${NATS_IMAGE:-nats:2}
    entrypoint: [nats-server, --config, /etc/nats/nats-server.conf, --store_dir, /data]
    command: []
    env_file: .env
    network_mode: host
    restart: always
    volumes:
      - ./nats-server.conf:/etc/nats/nats-server.conf:ro
      - ./nats-accounts.conf:/etc/nats/nats-accounts.conf:ro
      - events:/data

  policy:
    <<: *service
    command: [sandkeep-policy]
    environment:
      SANDKEEP_NATS_URL: nats://policy:${SANDKEEP_POLICY_PASSWORD:?}@127.0.0.1:4222
      SANDKEEP_NATS_STREAMS: ${SANDKEEP_NATS_STREAMS:-}
      SANDKEEP_METRICS: 127.0.0.1:7701

  guard:
    <<: *service
    command: [sandkeep-guard]
    environment:
      SANDKEEP_NATS_URL: nats://guard:${SANDKEEP_GUARD_PASSWORD:?}@127.0.0.1:4222
      SANDKEEP_METRICS: 127.0.0.1:7702

  snapshot:
    <<: *node
    command: [sandkeep-snapshot]
    # It looks among the runs' processes for files that are in use.
    pid: service:processes
    environment:
      SANDKEEP_NATS_URL: nats://snapshot:${SANDKEEP_SNAPSHOT_PASSWORD:?}@127.0.0.1:4222
      SANDKEEP_NODE: compose
      SANDKEEP_METRICS: 127.0.0.1:7703
      SANDKEEP_S3_URL: ${SANDKEEP_S3_URL:-}
      SANDKEEP_S3_REGION: ${SANDKEEP_S3_REGION:-}
      SANDKEEP_S3_KEY_ID: ${SANDKEEP_S3_KEY_ID:-}
      SANDKEEP_S3_SECRET: ${SANDKEEP_S3_SECRET:-}

  runtime:
    <<: *node
    command: [sandkeep-runtime]
    depends_on: [nats, policy, snapshot]
    pid: service:processes
    environment:
      SANDKEEP_NATS_URL: nats://runtime:${SANDKEEP_RUNTIME_PASSWORD:?}@127.0.0.1:4222
      SANDKEEP_NODE: compose
      SANDKEEP_METRICS: 127.0.0.1:7704

  # Holds the process namespace that those two share, so that either restarts alone, and reaps what ends in it.
  processes:
    <<: *service
    command: [sleep, 36500d]
    depends_on: []
    init: true
    network_mode: none

  gateway:
    <<: *service
    command: [sandkeep, serve]
    environment:
      SANDKEEP_NATS_URL: nats://client:${SANDKEEP_CLIENT_PASSWORD:?}@127.0.0.1:4222

volumes:
  events:
  node:
