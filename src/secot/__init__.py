"""Teach language models to search, and measure how far that carries them."""

import os

__version__ = "0.2.0.dev0"

# TRL and vLLM report usage to their makers unless told not to.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
