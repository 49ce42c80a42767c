"""A tool that leaves a forked child behind."""

import multiprocessing
import time
from pathlib import Path

from worker import tool


@tool
def spawn(note: str):
    """Start a child, and write its pid to a file."""
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    child.start()
    Path(note).write_text(str(child.pid))
    return "Started"
