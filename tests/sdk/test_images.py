"""Sandboxes from an image, which the test's engine has."""

import ctypes
import hashlib
import http.server
import io
import json
import os
import socket
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import operator
from e2b import SandboxException
from sandkeep import Sandkeep

IMAGE = os.environ["IMAGE"]


def test_an_image_is_a_template_whose_root_filesystem_is_undone_too(user):
    with pytest.raises(SandboxException, match="is not from docker.io"):
        user.sandbox(IMAGE)
    Path(os.environ["SANDKEEP_HOME"], "config.yaml").write_text(
        f"hosted: {{registries: [{IMAGE.split('/')[0]}]}}"
    )
    sandbox = user.sandbox(IMAGE, envs={"GIVEN": "yes"})
    sandbox.files.write("file", "text")
    assert (
        sandbox.commands.run("echo $GIVEN $PWD; cat file; rm /bin/vi").stdout
        == "yes /home/user\ntext"
    )
    sandbox.pause()
    Sandkeep(sandbox).undo()
    assert sandbox.connect().files.exists("/bin/vi")
    assert sandbox.kill()
    with pytest.raises(SandboxException, match="not the name of an image"):
        user.sandbox("sandkeep-1a2b:v1")


def test_a_missing_image_is_pulled(user):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        for name in ["bin/busybox", "bin/sh"]:
            archive.add("/usr/bin/busybox", name)
    blobs = {}

    def blob(kind, content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        blobs[digest] = content
        return {
            "mediaType": f"application/vnd.oci.image.{kind}",
            "digest": digest,
            "size": len(content),
        }

    layers = [blob("layer.v1.tar", layer.getvalue())]
    rootfs = {"type": "layers", "diff_ids": [layers[0]["digest"]]}
    config = blob(
        "config.v1+json",
        json.dumps({"os": "linux", "config": {}, "rootfs": rootfs}).encode(),
    )
    manifest = blob(
        "manifest.v1+json",
        json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode(),
    )

    class Registry(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rsplit("/")[-1].replace("latest", manifest["digest"])
            self.send_response(200)
            self.send_header("content-type", manifest["mediaType"])
            self.send_header("content-length", len(blobs.get(name, b"")))
            self.end_headers()
            self.wfile.write(blobs.get(name, b""))

    def listen_beside_the_engine():
        """The test's engine has a network namespace of its own, which only root may enter."""
        engine = socket.socket(socket.AF_UNIX)
        engine.connect(os.environ["DOCKER_HOST"].removeprefix("unix://"))
        pid = struct.unpack(
            "3i", engine.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )[0]
        assert (
            ctypes.CDLL(None).setns(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY), 0) == 0
        )
        return http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry)

    server = ThreadPoolExecutor().submit(listen_beside_the_engine).result()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    registry = f"127.0.0.1:{server.server_port}"
    Path(os.environ["SANDKEEP_HOME"], "config.yaml").write_text(
        f"hosted: {{registries: ['{registry}']}}"
    )
    sandbox = user.sandbox(f"{registry}/tiny")
    assert sandbox.commands.run("busybox ls /bin").stdout == "busybox\nsh\n"
    assert sandbox.kill()


def test_the_operators_devcontainer_is_a_template(user, tmp_path):
    (tmp_path / ".devcontainer.json").write_text(
        f'{{"image": "{IMAGE}", "onCreateCommand": "echo ready >/prepared"}}'
    )
    operator(
        "create",
        "dev",
        "--workspace",
        str(tmp_path),
        "--devcontainer",
        "--label",
        "template=true",
    )
    sandbox = user.sandbox("dev")
    assert (
        sandbox.commands.run("cat /prepared; ls -A").stdout
        == "ready\n.devcontainer.json\n"
    )
    assert sandbox.kill()
