preset:
  name: gitlab
  description: Clone, fetch and read from GitLab.com
network_policies:
  gitlab:
    endpoints:
      - {host: gitlab.com, port: 443, protocol: rest, access: read-only, allow_encoded_slash: true}
      # A fetch. A push would be git-receive-pack.
      - host: gitlab.com
        port: 443
        protocol: rest
        rules:
          - allow: {method: POST, path: "/**/*.git/git-upload-pack"}
          - allow: {method: POST, path: "/**/*.git/info/lfs/objects/batch"}
      # The API has its own endpoint, so that no write to it can be named like a fetch.
      - host: gitlab.com
        port: 443
        protocol: rest
        path: "/api/**"
        allow_encoded_slash: true
        rules:
          - allow: {method: GET, path: "/**"}
