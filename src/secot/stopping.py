"""Stopping on request, as a job must before its time limit.

A job script names a file in `SECOT_STOP_FILE`, and creates it when the scheduler's warning comes.
Long work looks for the file right after it has saved, so every attempt gets somewhere.
"""

import os

from secot.errors import Interrupted

STOP_FILE = "SECOT_STOP_FILE"
STOP_AT_STEP = "SECOT_STOP_AT_STEP"
"""Training saves and stops after this step. A smoke test uses it to try a resume."""


def stop_requested() -> bool:
    return os.path.exists(os.environ.get(STOP_FILE, ""))


def stop_if_requested(saved: str) -> None:
    """`saved` says how much is safe on disk."""
    if stop_requested():
        raise Interrupted(f"saved {saved}; the same command resumes")
