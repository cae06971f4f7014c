"""Compiles the device against the installed PyTorch, once for each version of either."""

import fcntl
import importlib.metadata
import importlib.util
import subprocess
import zlib
from pathlib import Path

HERE = Path(__file__).parent


def built():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = b"".join(path.read_bytes() for path in sorted([HERE / "device.cpp", *HERE.glob("*.h")]))
    library = HERE / "__pycache__" / f"device-{importlib.metadata.version('torch')}-{zlib.crc32(sources):08x}.so"
    library.parent.mkdir(exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # All ranks come here at once.
        if not library.exists():
            flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{torch}/include"]
            linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", HERE / "device.cpp", *flags, *linked, "-o", library.with_suffix(".new")], check=True)
            library.with_suffix(".new").rename(library)
    return library
