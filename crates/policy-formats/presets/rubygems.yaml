preset:
  name: rubygems
  description: Fetch Ruby gems with gem or Bundler
network_policies:
  rubygems:
    endpoints:
      - {host: rubygems.org, port: 443, protocol: rest, access: read-only}
      - {host: index.rubygems.org, port: 443, protocol: rest, access: read-only}
