"""The facts about this machine that a timing depends on."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Dict, Optional


def read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace").strip("\0\n")
    except OSError:
        return ""


def hardware() -> str:
    """A board's model, or else the processor's."""
    processor = re.search(r"^model name\s*: (.+)", read("/proc/cpuinfo"), re.MULTILINE)
    return read("/proc/device-tree/model") or (processor.group(1) if processor else platform.machine())


def power_mode() -> Optional[str]:
    """A Jetson's nvpmodel mode, which can change its speed severalfold. None where there is none."""
    # A login over ssh may lack /usr/sbin in its PATH.
    program = shutil.which("nvpmodel", path=os.environ.get("PATH", "") + os.pathsep + "/usr/sbin")
    if program is None:
        return None
    try:
        answer = subprocess.run([program, "-q"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    mode = re.search(r"Power Mode\s*:\s*(.+)", answer.stdout.decode(errors="replace"))
    return mode.group(1).strip() if mode else None


def describe() -> Dict[str, Optional[str]]:
    return {"hardware": hardware(), "power_mode": power_mode()}
