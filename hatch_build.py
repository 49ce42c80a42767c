"""Compiles the native kernel along with the package. Without a compiler, the package does without it."""

import os
import runpy
import shlex
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        script = runpy.run_path(str(Path(self.root, "worker/engine/runners/native/build.py")))
        libraries, problems = script["build"](shlex.split(os.environ.get("CXX") or "c++"))
        for problem in problems:
            self.app.display_warning(f"Skipping a native kernel: {problem}")
        # An editable install finds them beside their sources.
        if libraries and version != "editable":
            build_data["artifacts"] += [f"/{library.relative_to(self.root)}" for library in libraries]
            build_data["pure_python"] = False
            # They are loaded through ctypes, so any Python will do.
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
