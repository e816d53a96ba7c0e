preset:
  name: gitlab
  description: Clone, fetch and read from GitLab.com
network_policies:
  gitlab:
    endpoints:
      # The API names a project as group%2Fproject.
      - host: gitlab.com
        port: 443
        protocol: rest
        allow_encoded_slash: true
        rules:
          - allow: {method: GET, path: "/**"}
          # A fetch. A push would be git-receive-pack.
          - allow: {method: POST, path: "/**/*.git/git-upload-pack"}
          - allow: {method: POST, path: "/**/*.git/info/lfs/objects/batch"}
