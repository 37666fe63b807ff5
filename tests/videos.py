"""Small videos with the features that make seeking hard."""

import ctypes
import subprocess
from unittest.mock import patch

with patch.object(ctypes, "RTLD_GLOBAL", ctypes.RTLD_LOCAL):
    import decord as decord  # It would share its own FFmpeg's symbols, and torchcodec then crashes.

FRAMES = 60
_H264 = "-c:v libx264 -pix_fmt yuv420p -sc_threshold 0"
KINDS = {
    "b_frames.mp4": f"{_H264} -g 12 -bf 3 -b_strategy 0",
    "short_groups.mp4": f"{_H264} -g 2",
    "one_group.mp4": f"{_H264} -colorspace bt709 -color_primaries bt709 -color_trc bt709",
    "open_groups.mp4": f"{_H264} -g 14 -bf 3 -b_strategy 0 -x264-params open-gop=1",
    "intra_refresh.mp4": f"{_H264} -g 10 -x264-params intra-refresh=1",
    "variable_rate.mp4": f"{_H264} -g 9 -vf setpts=N+2*floor(N/7)+9*gt(N\\,30) -fps_mode passthrough",
    "late_start.mp4": f"{_H264} -g 12 -output_ts_offset 1.4",
    "cut_end.mp4": f"{_H264} -g 12 -movflags faststart",
    "with_sound.mp4": f"-f lavfi -i sine=duration=2 {_H264} -g 12",
    "ten_bits.mp4": "-c:v libx264 -pix_fmt yuv420p10le -g 12",
    "h264.mkv": f"{_H264} -g 12",
    "av1.mp4": "-c:v libaom-av1 -cpu-used 8 -pix_fmt yuv420p -g 10",
    "mjpeg.avi": "-c:v mjpeg -pix_fmt yuvj420p",
    "mpeg4.avi": "-c:v mpeg4 -g 12 -bf 2",
}


def write_video(path, options=None, pattern="testsrc2"):
    source = f"-v error -y -f lavfi -i {pattern}=size=100x66:rate=30"
    command = ["ffmpeg", *source.split(), *(options or KINDS[path.name]).split(), "-frames:v", str(FRAMES), path]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    if path.stem == "cut_end":
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    return path
