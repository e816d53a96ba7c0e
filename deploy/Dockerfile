# The four services and the gateway. The context is a directory with the five programs:
#
#   docker build -f deploy/Dockerfile -t sandkeep target/release
#
# A node's sandboxes get the programs that the base has under /usr. It needs root certificates, and a glibc no older
# than the programs' own, unless they are static.
ARG BASE=buildpack-deps:stable-scm
FROM ${BASE}
RUN echo sandkeep:x:7700:7700::/var/lib/sandkeep:/bin/sh >>/etc/passwd && echo sandkeep:x:7700: >>/etc/group \
    && mkdir -p /var/lib/sandkeep && chown 7700:7700 /var/lib/sandkeep && chmod 700 /var/lib/sandkeep
COPY sandkeep sandkeep-policy sandkeep-guard sandkeep-snapshot sandkeep-runtime /usr/local/bin/
USER 7700:7700
ENV SANDKEEP_HOME=/var/lib/sandkeep SANDKEEP_LOG_FORMAT=json
CMD ["sandkeep", "--help"]
