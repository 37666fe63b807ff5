"""What `speedtune run` gains on jobs that are built on frameworks, from an empty cache and store."""

import sys

from framework_data import write_more
from unedited import compare, missed_in, prepare, report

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
}
"""These are targets for the gain in the last epochs."""


def main() -> int:
    arguments = prepare(__doc__, list(LEAST_LATE))
    write_more(arguments.work)
    results = [compare(name, arguments) for name in arguments.names]
    short = [each for each in results if each.late < LEAST_LATE[each.name]]
    return report(missed_in(results) + [f"{LEAST_LATE[each.name]}x for {each.name}" for each in short])


if __name__ == "__main__":
    sys.exit(main())
