"""What `speedtune run` gains on jobs that are built on frameworks, from an empty cache and store."""

import argparse
import statistics
import sys

from framework_data import write_more, write_videos_and_scans
from unedited import compare, missed_in, prepare, report, run

LEAST_LATE = {
    "yolo": 1.8,
    "timm_mixup": 4.0,
    "detection_v2": 2.5,
    "vit_processor": 4.0,
    "llava_collator": 3.0,
    "whisper_collator": 8.0,
    "hugging_face_stream": 1.5,
    "paired_patches": 5.0,
    "pandas_rows": 6.0,
    "tokenised_text": 1.5,
    "audio_features": 4.0,
    "volume_patches": 4.0,
    "open_hdf5": 5.0,
    "albumentations_masks": 3.0,
    "video_frames": 3.0,
    "video_clips": 4.0,
    "robot_cameras": 3.0,
    "monai_volumes": 5.0,
}
"""These are targets for the gain in the last epochs."""


def beside_cache_dataset(arguments: argparse.Namespace) -> list[str]:
    """Compare the last epochs with those of MONAI's own cache, which needs an edit and holds all in memory."""
    jobs = [("monai_cache_dataset", False), ("monai_volumes", True)] * 2
    late = [statistics.median(run(name, 20, arguments, ours=ours).epochs[-6:]) for name, ours in jobs]
    print(f"speedtune run gives {(gain := sum(late[::2]) / sum(late[1::2])):.2f}x the rate of CacheDataset.")
    return ["the lead over CacheDataset"] * (gain <= 1)


def main() -> int:
    arguments = prepare(__doc__, list(LEAST_LATE))
    write_more(arguments.work)
    write_videos_and_scans(arguments.work)
    results = [compare(name, arguments) for name in arguments.names]
    short = [each for each in results if each.late < LEAST_LATE[each.name]]
    missed = missed_in(results) + (beside_cache_dataset(arguments) if "monai_volumes" in arguments.names else [])
    return report(missed + [f"{LEAST_LATE[each.name]}x for {each.name}" for each in short])


if __name__ == "__main__":
    sys.exit(main())
