preset:
  name: openai
  description: The OpenAI API
network_policies:
  openai:
    endpoints:
      - {host: api.openai.com, port: 443}
