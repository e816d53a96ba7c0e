preset:
  name: gemini
  description: The Google Gemini API
network_policies:
  gemini:
    endpoints:
      - {host: generativelanguage.googleapis.com, port: 443}
