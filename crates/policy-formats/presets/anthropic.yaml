preset:
  name: anthropic
  description: The Anthropic API
network_policies:
  anthropic:
    endpoints:
      - {host: api.anthropic.com, port: 443}
