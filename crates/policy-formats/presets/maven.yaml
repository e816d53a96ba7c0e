preset:
  name: maven
  description: Fetch Java packages with Maven or Gradle
network_policies:
  maven:
    endpoints:
      - {host: repo.maven.apache.org, port: 443, protocol: rest, access: read-only}
      - {host: repo1.maven.org, port: 443, protocol: rest, access: read-only}
      - host: plugins.gradle.org
        port: 443
        protocol: rest
        rules:
          - allow: {method: GET, path: "/m2/**"}
      - {host: plugins-artifacts.gradle.org, port: 443, protocol: rest, access: read-only}
      # The wrapper's download redirects to a release on GitHub.
      - host: github.com
        port: 443
        protocol: rest
        rules:
          - allow: {method: GET, path: "/gradle/gradle-distributions/releases/download/**"}
      - {host: release-assets.githubusercontent.com, port: 443, protocol: rest, access: read-only}
      - host: services.gradle.org
        port: 443
        protocol: rest
        rules:
          - allow: {method: GET, path: "/distributions/**"}
          - allow: {method: GET, path: "/versions/**"}
      - {host: downloads.gradle.org, port: 443, protocol: rest, access: read-only}
      - {host: maven.google.com, port: 443, protocol: rest, access: read-only}
      - host: dl.google.com
        port: 443
        protocol: rest
        rules:
          - allow: {method: GET, path: "/dl/android/maven2/**"}
          - allow: {method: GET, path: "/android/maven2/**"}
