preset:
  name: debian
  description: Fetch Debian packages with apt
network_policies:
  debian:
    endpoints:
      - {host: deb.debian.org, ports: [80, 443], protocol: rest, access: read-only}
      - {host: security.debian.org, ports: [80, 443], protocol: rest, access: read-only}
      - {host: cdn-fastly.deb.debian.org, ports: [80, 443], protocol: rest, access: read-only}
