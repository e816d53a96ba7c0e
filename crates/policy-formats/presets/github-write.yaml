preset:
  name: github-write
  description: All of GitHub, with pushes and the whole API, as you
network_policies:
  github-write:
    endpoints:
      - {host: github.com, port: 443}
      - {host: api.github.com, port: 443}
      - {host: uploads.github.com, port: 443}
      - {host: codeload.github.com, port: 443}
      - {host: lfs.github.com, port: 443}
      - {host: "*.githubusercontent.com", port: 443}
      # Where LFS sends its objects.
      - {host: github-cloud.s3.amazonaws.com, port: 443}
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
git_credentials: [github.com]
