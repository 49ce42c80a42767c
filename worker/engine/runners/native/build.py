"""Compiles the kernel, once for each instruction set. The package's build runs this file by its
path, so it imports nothing of the package. After editing the C++, run it again.
"""

import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class InstructionSet(NamedTuple):
    """The CPU features that one build of the kernel needs."""

    vector_bits: int
    features: tuple[str, ...]
    """The names in /proc/cpuinfo. The compiler's flags are the same names without underscores."""

    @property
    def flags(self) -> list[str]:
        features = (f"-m{feature.replace('_', '')}" for feature in self.features)
        return [f"-DVECTOR_BITS={self.vector_bits}", *features]


FOLDER = Path(__file__).parent
# The fastest first.
INSTRUCTION_SETS = {
    "avx512": InstructionSet(512, ("avx2", "fma", "avx512f", "avx512bw", "avx512_vnni", "avx512_bf16")),
    "avx2": InstructionSet(256, ("avx2", "fma")),
}
# A fused multiply-add rounds differently, so the compiler must not choose where to use one.
_FLAGS = ["-std=c++17", "-O3", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC", "-fvisibility=hidden"]


class BuildError(Exception):
    """The compiler is missing, or failed."""


def library_path(name: str) -> Path:
    """Where a build goes. The name has a digest of the sources, so that a stale build is never loaded."""
    sources = b"".join(path.read_bytes() for path in sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")]))
    return FOLDER / f"kernel-{name}-{hashlib.sha256(sources).hexdigest()[:12]}.so"


def compile_kernel(target: Path, flags: Iterable[str], compiler: Sequence[str] = ("c++",)) -> None:
    # Others may be loading the target, so it appears only when it is whole.
    partial = target.with_suffix(f".{os.getpid()}.partial")
    command = [*compiler, *_FLAGS, *flags, str(FOLDER / "step.cpp"), "-o", str(partial)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"cannot run the C++ compiler {compiler[0]!r}: {error.strerror}") from error
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{compiler[0]} failed:\n{error.stderr[-2000:]}") from error
    partial.replace(target)


def build(compiler: Sequence[str] = ("c++",)) -> tuple[list[Path], list[str]]:
    """Returns the libraries that now exist, and why any others do not."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return [], ["the kernel is for Linux on x86-64"]
    built, problems = [], []
    for name, instructions in INSTRUCTION_SETS.items():
        target = library_path(name)
        try:
            if not target.exists():
                compile_kernel(target, instructions.flags, compiler)
            built.append(target)
        except BuildError as error:
            problems.append(f"{name}: {error}")
    for stale in set(FOLDER.glob("kernel-*.so")) - set(built):
        stale.unlink(missing_ok=True)
    return built, problems


if __name__ == "__main__":
    sys.exit("\n".join(build(sys.argv[1:] or ("c++",))[1]) or None)
