preset:
  name: gitlab-write
  description: All of GitLab.com, with pushes and the whole API, as you
network_policies:
  gitlab-write:
    endpoints:
      - {host: gitlab.com, port: 443}
git_credentials: [gitlab.com]
