preset:
  name: github
  description: Clone, fetch and read from GitHub
network_policies:
  github:
    endpoints:
      - {host: github.com, port: 443, protocol: rest, access: read-only, allow_encoded_slash: true}
      # A fetch. A push would be git-receive-pack.
      - host: github.com
        port: 443
        protocol: rest
        rules:
          - allow: {method: POST, path: "/*/*/git-upload-pack"}
          - allow: {method: POST, path: "/*/*/info/lfs/objects/batch"}
      # GraphQL is left out, since a query and a mutation are the same POST.
      - host: api.github.com
        port: 443
        protocol: rest
        access: read-only
        allow_encoded_slash: true
      - host: codeload.github.com
        port: 443
        protocol: rest
        access: read-only
        allow_encoded_slash: true
      - host: "*.githubusercontent.com"
        port: 443
        protocol: rest
        access: read-only
        allow_encoded_slash: true
