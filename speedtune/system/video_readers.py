"""Find out whether the installed video readers can decode."""

import subprocess
import sys
from importlib.util import find_spec

_FFMPEG_OF = {
    "av": "import av; print(av.library_versions['libavcodec'][0])",
    "cv2": "import cv2, re; print(re.search(r'avcodec: +YES \\(\\D*(\\d*)', cv2.getBuildInformation())[1])",
    "decord": "import decord; print()",
    "torchcodec": "from torchcodec import _core; print(_core.get_ffmpeg_library_versions()['libavcodec'][0])",
}
"""Each program prints the major version of the reader's libavcodec, or fails if it has none."""
_FIXES = {
    "torchcodec": "cannot load FFmpeg. Install a version that it supports, as with: apt install ffmpeg",
    "cv2": "cannot be imported, or was built without FFmpeg. Run: pip install --force-reinstall opencv-python-headless",
}
_SECONDS = 120


def video_readers() -> dict[str, str]:
    """Return the state of each reader that is installed. Each runs in its own process, as two of them can clash."""
    return {name: _state_of(name) for name in _FFMPEG_OF if find_spec(name)}


def _state_of(name: str) -> str:
    command = [sys.executable, "-c", _FFMPEG_OF[name]]
    try:
        version = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=_SECONDS).strip()
    except subprocess.SubprocessError:
        return _FIXES.get(name, f"cannot be imported. Run: pip install --force-reinstall {name}")
    return f"ok, with libavcodec {version}" if version else "ok"
