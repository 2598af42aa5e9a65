"""Compiles protocol/perdure_protocol/proto/*.proto. With --check, fails if the generated code is stale."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from temporalio.api.workflowservice.v1 import request_response_pb2

ROOT = Path(__file__).parents[1] / "protocol"
PROTOS = Path("perdure_protocol/proto")


def with_dependencies(file: FileDescriptor, found: dict[str, FileDescriptor]) -> dict[str, FileDescriptor]:
    if file.name not in found:
        for dependency in file.dependencies:
            with_dependencies(dependency, found)
        found[file.name] = file
    return found


def generate(scratch: Path) -> dict[Path, str]:
    # The temporalio wheel has descriptors and no .proto files, so imports resolve against those.
    temporal = FileDescriptorSet()
    for file in with_dependencies(request_response_pb2.DESCRIPTOR, {}).values():
        temporal.file.add().ParseFromString(file.serialized_pb)
    (scratch / "temporal.pb").write_bytes(temporal.SerializeToString())
    subprocess.run(
        [
            *(sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_in={scratch}/temporal.pb"),
            f"--plugin=protoc-gen-mypy={Path(sys.executable).with_name('protoc-gen-mypy')}",
            *(f"--python_out={scratch}", f"--mypy_out=quiet:{scratch}"),
            *sorted(str(path.relative_to(ROOT)) for path in (ROOT / PROTOS).glob("*.proto")),
        ],
        cwd=ROOT,
        check=True,
    )
    return {ROOT / PROTOS / path.name: adapt(path.read_text()) for path in (scratch / PROTOS).iterdir()}


def adapt(code: str) -> str:
    code = re.sub(r"(?m)^from temporal\.", "from temporalio.", code)
    # The compiler's code refuses any runtime older than the compiler, though it only loads a serialized descriptor.
    # Without that check, Perdure can share a process with libraries that need an older protobuf.
    code = code.replace("from google.protobuf import runtime_version as _runtime_version\n", "")
    return re.sub(r"(?ms)^_runtime_version\.ValidateProtobufRuntimeVersion\(.*?^\)\n", "", code)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generated = generate(Path(scratch))
    stale = [path for path, text in generated.items() if not path.exists() or path.read_text() != text]
    if stale and "--check" in sys.argv:
        sys.exit(f"Out of date: {', '.join(path.name for path in stale)}. Run `make generate`.")
    for path in stale:
        path.write_text(generated[path])


if __name__ == "__main__":
    main()
