preset:
  name: github
  description: Clone, fetch and read from GitHub
network_policies:
  github:
    endpoints:
      - {host: github.com, port: 443, protocol: rest, access: read-only, allow_encoded_slash: true}
      # A fetch. A push would be git-receive-pack.
      - host: github.com
        port: 443
        protocol: rest
        rules:
          - allow: {method: POST, path: "/*/*/git-upload-pack"}
          - allow: {method: POST, path: "/*/*/info/lfs/objects/batch"}
      # GraphQL is left out, since a query and a mutation are the same POST.
      - host: api.github.com
        port: 443
        protocol: rest
        access: read-only
        allow_encoded_slash: true
      - host: codeload.github.com
        port: 443
        protocol: rest
        access: read-only
        allow_encoded_slash: true
      - host: "*.githubusercontent.com"
        port: 443
        protocol: rest
        access: read-only
        allow_encoded_slash: true
      # The logs of Actions. Anybody can register another name of this form, so each is listed.
      - {host: productionresultssa0.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa1.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa2.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa3.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa4.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa5.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa6.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa7.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa8.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa9.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa10.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa11.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa12.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa13.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa14.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa15.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa16.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa17.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa18.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
      - {host: productionresultssa19.blob.core.windows.net, port: 443, protocol: rest, access: read-only}
