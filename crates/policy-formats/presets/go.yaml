preset:
  name: go
  description: Fetch Go modules and toolchains
network_policies:
  go:
    endpoints:
      - {host: proxy.golang.org, port: 443, protocol: rest, access: read-only}
      - {host: sum.golang.org, port: 443, protocol: rest, access: read-only}
      # The proxy redirects large modules to its own bucket.
      - host: storage.googleapis.com
        port: 443
        protocol: rest
        rules:
          - allow: {method: GET, path: "/proxy-golang-org-prod/**"}
