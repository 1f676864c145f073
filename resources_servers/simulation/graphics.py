"""Where a simulator draws: on an NVIDIA GPU if this process may use one, and otherwise in software."""

import ctypes.util
import os
from pathlib import Path


def has_gpu() -> bool:
    """It asks no library, because loading one of them may decide how MuJoCo draws."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(Path("/dev").glob("nvidia[0-9]*"))


def choose_mujoco_gl(device: str) -> None:
    """Set `MUJOCO_GL` unless the user has. MuJoCo reads it when it is imported."""
    if "MUJOCO_GL" in os.environ:
        return
    if device == "cuda" or (device == "auto" and has_gpu() and ctypes.util.find_library("EGL_nvidia")):
        os.environ["MUJOCO_GL"] = "egl"
        # EGL itself sees all the cards.
        if (first := os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]).isdigit():
            os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", first)
    elif ctypes.util.find_library("OSMesa"):
        os.environ["MUJOCO_GL"] = "osmesa"
