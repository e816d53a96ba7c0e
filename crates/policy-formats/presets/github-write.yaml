preset:
  name: github-write
  description: All of GitHub, with pushes and the whole API
network_policies:
  github-write:
    endpoints:
      - {host: github.com, port: 443}
      - {host: api.github.com, port: 443}
      - {host: uploads.github.com, port: 443}
      - {host: codeload.github.com, port: 443}
      - {host: lfs.github.com, port: 443}
      - {host: "*.githubusercontent.com", port: 443}
