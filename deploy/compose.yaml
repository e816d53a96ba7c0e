# NATS with policy and guard, for nodes on this machine. Build the image as the Dockerfile says, put
# the passwords that nats-server.conf lists in .env, then: docker compose up -d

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

  policy: &replica
    image: ${SANDKEEP_IMAGE:-sandkeep}
    command: [sandkeep-policy]
    environment:
      SANDKEEP_NATS_URL: nats://policy:${SANDKEEP_POLICY_PASSWORD:?}@127.0.0.1:4222
    depends_on: [nats]
    network_mode: host
    restart: always
    read_only: true
    cap_drop: [ALL]

  guard:
    <<: *replica
    command: [sandkeep-guard]
    environment:
      SANDKEEP_NATS_URL: nats://guard:${SANDKEEP_GUARD_PASSWORD:?}@127.0.0.1:4222

volumes:
  events:
