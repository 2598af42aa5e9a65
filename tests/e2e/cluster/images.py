"""Container images made of this machine's own files, in the layout of `docker save`."""

import hashlib
import io
import json
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from tests.support.tools import find_program

PAUSE = "localhost/pause:lab"
PYTHON = "localhost/python:lab"

_ARCHITECTURES = {"aarch64": "arm64", "x86_64": "amd64"}
_LEFT_OUT = re.compile(r"/(site-packages|test|idlelib|ensurepip|config-3[^/]*)$|\.opt-\d\.pyc$")
_LIBRARIES = "usr/local/lib"


def pause():
    return _image(PAUSE, ["sleep", "2147483647"], _add_shell)


def python():
    return _image(PYTHON, ["python"], _add_shell, _add_python)


def _add_shell(layer):
    busybox = find_program("busybox")
    layer.add(busybox, "bin/busybox")
    for name in subprocess.check_output([busybox, "--list"], text=True).split():
        if name != "busybox":
            _add_entry(layer, f"bin/{name}", type=tarfile.SYMTYPE, linkname="busybox")
    _add_entry(layer, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
    _add_entry(layer, "etc/passwd", b"root:x:0:0::/:/bin/sh\n")


def _add_python(layer):
    stdlib = Path(sysconfig.get_path("stdlib"))
    layer.add(stdlib, f"{_LIBRARIES}/{stdlib.name}", filter=lambda each: None if _LEFT_OUT.search(each.name) else each)
    interpreter = Path(sys.executable).resolve()
    layer.add(interpreter, "usr/local/bin/python3")
    _add_entry(layer, "usr/local/bin/python", type=tarfile.SYMTYPE, linkname="python3")
    linked = subprocess.run(["ldd", interpreter, *stdlib.glob("lib-dynload/*.so")], capture_output=True, text=True)
    for name, path in sorted(set(re.findall(r"(?:(\S+) => )?(/\S+) \(0x", linked.stdout))):
        # The loader has no short name, and must be where the program says that it is.
        layer.add(path, f"{_LIBRARIES}/{Path(name).name}" if name else path)


def _image(name, command, *steps):
    contents = io.BytesIO()
    with tarfile.open(fileobj=contents, mode="w", dereference=True) as layer:
        for step in steps:
            step(layer)
    environment = ["PATH=/usr/local/bin:/bin", "PYTHONHOME=/usr/local", f"LD_LIBRARY_PATH=/{_LIBRARIES}"]
    config = {
        "architecture": _ARCHITECTURES[platform.machine()],
        "os": "linux",
        "config": {"Cmd": command, "Env": environment},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(contents.getvalue()).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    image = io.BytesIO()
    with tarfile.open(fileobj=image, mode="w") as archive:
        _add_entry(archive, "manifest.json", json.dumps(manifest).encode())
        _add_entry(archive, "config.json", json.dumps(config).encode())
        _add_entry(archive, "layer.tar", contents.getvalue())
    return image.getvalue()


def _add_entry(archive, name, data=b"", **attributes):
    entry = tarfile.TarInfo(name)
    entry.size = len(data)
    for attribute, value in attributes.items():
        setattr(entry, attribute, value)
    archive.addfile(entry, io.BytesIO(data))
