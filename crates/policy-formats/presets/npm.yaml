preset:
  name: npm
  description: Fetch packages with npm, pnpm, Yarn or Bun
network_policies:
  npm:
    endpoints:
      # A scoped package is asked for as /@scope%2Fname. Publishing is a PUT.
      - host: registry.npmjs.org
        port: 443
        protocol: rest
        allow_encoded_slash: true
        rules:
          - allow: {method: GET, path: "/**"}
          - allow: {method: POST, path: "/-/npm/v1/security/advisories/bulk"}
          - allow: {method: POST, path: "/-/npm/v1/security/audits"}
          - allow: {method: POST, path: "/-/npm/v1/security/audits/quick"}
      - host: registry.yarnpkg.com
        port: 443
        protocol: rest
        allow_encoded_slash: true
        rules:
          - allow: {method: GET, path: "/**"}
          - allow: {method: POST, path: "/-/npm/v1/security/advisories/bulk"}
          - allow: {method: POST, path: "/-/npm/v1/security/audits"}
          - allow: {method: POST, path: "/-/npm/v1/security/audits/quick"}
      - {host: repo.yarnpkg.com, port: 443, protocol: rest, access: read-only}
      # The headers that node-gyp builds against.
      - host: nodejs.org
        port: 443
        protocol: rest
        rules:
          - allow: {method: GET, path: "/dist/**"}
          - allow: {method: GET, path: "/download/release/**"}
