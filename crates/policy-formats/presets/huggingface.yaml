preset:
  name: huggingface
  description: Download models and datasets from Hugging Face
network_policies:
  huggingface:
    endpoints:
      # A revision may be named as refs%2Fpr%2F1.
      - host: huggingface.co
        port: 443
        protocol: rest
        access: read-only
        allow_encoded_slash: true
      # A fetch. A push would be git-receive-pack.
      - host: huggingface.co
        port: 443
        protocol: rest
        rules:
          - allow: {method: POST, path: "/**/git-upload-pack"}
          - allow: {method: POST, path: "/**/info/lfs/objects/batch"}
      # The API has its own endpoint, so that no write to it can be named like a fetch.
      - host: huggingface.co
        port: 443
        protocol: rest
        path: "/api/**"
        allow_encoded_slash: true
        rules:
          - allow: {method: GET, path: "/**"}
          - allow: {method: POST, path: "/api/*/*/*/paths-info/*"}
      - {host: hf.co, port: 443, protocol: rest, access: read-only, allow_encoded_slash: true}
      # Files come from the CDN and the Xet storage hosts.
      - {host: "**.hf.co", port: 443, protocol: rest, access: read-only, allow_encoded_slash: true}
