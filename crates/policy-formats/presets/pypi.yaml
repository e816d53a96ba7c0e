preset:
  name: pypi
  description: Fetch Python packages with pip, uv or Poetry
network_policies:
  pypi:
    endpoints:
      - {host: pypi.org, port: 443, protocol: rest, access: read-only}
      - {host: files.pythonhosted.org, port: 443, protocol: rest, access: read-only}
      # uv's builds of Python.
      - {host: releases.astral.sh, port: 443, protocol: rest, access: read-only}
