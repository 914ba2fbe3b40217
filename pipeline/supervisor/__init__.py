"""Lifecycle and wiring of the gateway's processes."""

import os

# Before NumPy is imported, in the supervisor and in each child. Its threads would only take memory, and prevent a fork.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
