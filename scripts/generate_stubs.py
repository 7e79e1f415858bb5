"""Writes the committed stubs: protobuf's, and the C++ module's. With --check, compares them."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTO_STUBS = ROOT / "common/octavo_common/protos"
NATIVE_STUB = ROOT / "kernels/octavo_kernels/cpu/_native.pyi"


def generate(scratch: Path) -> dict[Path, str]:
    plugins = Path(sys.executable).parent
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos"]
    protoc += [f"--plugin={plugins}/protoc-gen-{name}" for name in ("mypy", "mypy_grpc")]
    protos = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("protos/**/*.proto"))
    services = [path for path in protos if "\nservice " in (ROOT / path).read_text()]
    native = scratch / "native.stub"
    for command in (
        [*protoc, f"--python_out={scratch}", f"--mypy_out=quiet:{scratch}", *protos],
        [*protoc, f"--grpc_python_out={scratch}", f"--mypy_grpc_out=quiet:{scratch}", *services],
        [
            sys.executable,
            "-m",
            "nanobind.stubgen",
            "-qm",
            "octavo_kernels.cpu._native",
            "-o",
            native,
        ],
    ):
        subprocess.run(command, cwd=ROOT, check=True)

    stubs = {NATIVE_STUB: native.read_text()}
    for path in scratch.glob("octavo/**/*_pb2*"):
        # protoc names modules after the proto package, and `octavo` is taken by the command line.
        text = re.sub(
            r"from octavo(\.\w+)*\.v1 import", "from octavo_common.protos import", path.read_text()
        )
        text = re.sub(r"'octavo(?:\.\w+)*\.v1\.(\w+_pb2)'", r"'octavo_common.protos.\1'", text)
        stubs[PROTO_STUBS / path.name] = text
    return stubs


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        stubs = generate(Path(scratch))
    stale = [path for path, text in stubs.items() if not path.exists() or path.read_text() != text]
    if "--check" in sys.argv and stale:
        sys.exit(f"Run `make stubs`. Out of date: {', '.join(path.name for path in stale)}")
    for path in stale:
        path.write_text(stubs[path])


if __name__ == "__main__":
    main()
