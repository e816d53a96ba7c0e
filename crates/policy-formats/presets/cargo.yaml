preset:
  name: cargo
  description: Fetch Rust crates and toolchains
network_policies:
  cargo:
    endpoints:
      - {host: index.crates.io, port: 443, protocol: rest, access: read-only}
      - {host: static.crates.io, port: 443, protocol: rest, access: read-only}
      # Search and older downloads. Publishing is a PUT.
      - host: crates.io
        port: 443
        protocol: rest
        rules:
          - allow: {method: GET, path: "/api/v1/crates"}
          - allow: {method: GET, path: "/api/v1/crates/**"}
      - {host: static.rust-lang.org, port: 443, protocol: rest, access: read-only}
