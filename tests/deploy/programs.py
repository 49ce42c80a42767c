"""The programs that check the deployment files. Without one, a test skips."""

import os
import shutil
import subprocess

import pytest

from harness.processes import clean_environment
from tests.support.peers import PEERS


def find(name):
    path = shutil.which(name, path=os.pathsep.join([str(PEERS / "deploy/bin"), os.environ["PATH"]]))
    return path or pytest.skip(f"{name} is missing: run .ci/install-deploy-peers")


def output_of(*command, env=None, cwd=None):
    """Its standard output. It must succeed."""
    done = subprocess.run(
        list(map(str, command)), env=env or clean_environment(), cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout
