# The services that belong to no node. A node's own need its files and its kernel, and run under systemd.
#
#   cargo build --release && docker build -f deploy/Dockerfile -t sandkeep target/release

# Its glibc must be no older than that of the machine which built them.
ARG BASE=debian:stable-slim
FROM ${BASE}
COPY sandkeep-policy sandkeep-guard /usr/local/bin/
USER 65534:65534
ENV SANDKEEP_HOME=/nonexistent SANDKEEP_LOG_FORMAT=json
CMD ["sandkeep-policy"]
