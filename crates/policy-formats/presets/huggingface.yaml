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
        allow_encoded_slash: true
        rules:
          - allow: {method: GET, path: "/**"}
          - allow: {method: POST, path: "/api/*/*/*/paths-info/*"}
          - allow: {method: POST, path: "/api/*/*/paths-info/*"}
          - allow: {method: POST, path: "/**/git-upload-pack"}
          - allow: {method: POST, path: "/**/info/lfs/objects/batch"}
      - {host: hf.co, port: 443, protocol: rest, access: read-only, allow_encoded_slash: true}
      # Files come from the LFS and Xet storage hosts.
      - {host: "**.hf.co", port: 443, protocol: rest, access: read-only, allow_encoded_slash: true}
      - {host: "cdn-lfs*.huggingface.co", port: 443, protocol: rest, access: read-only}
