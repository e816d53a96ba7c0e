preset:
  name: debian
  description: Fetch Debian's and Ubuntu's packages with apt
network_policies:
  debian:
    endpoints:
      - {host: deb.debian.org, ports: [80, 443], protocol: rest, access: read-only}
      - {host: security.debian.org, ports: [80, 443], protocol: rest, access: read-only}
      - {host: cdn-fastly.deb.debian.org, ports: [80, 443], protocol: rest, access: read-only}
      - {host: archive.ubuntu.com, ports: [80, 443], protocol: rest, access: read-only}
      - {host: "*.archive.ubuntu.com", ports: [80, 443], protocol: rest, access: read-only}
      - {host: security.ubuntu.com, ports: [80, 443], protocol: rest, access: read-only}
      - {host: ports.ubuntu.com, ports: [80, 443], protocol: rest, access: read-only}
