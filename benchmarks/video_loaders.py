"""Loaders of video frames and medical volumes. None of them knows of speedtune."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from framework_data import CLIP_FRAMES, CLIPS, RATE, RECORDING_FRAMES, RECORDINGS, SCANS
from recipe_loaders import Data, shuffled
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

CLIP_LENGTH, CLIPS_A_VIDEO = 16, 5


class Moments(Dataset):
    """One frame of a robot's recording, found by its time with PyAV."""

    def __init__(self, data: Data) -> None:
        self.folder, self.crop = data.root / "robot", v2.RandomCrop((432, 576))

    def __len__(self) -> int:
        return RECORDINGS * RECORDING_FRAMES

    def __getitem__(self, index: int) -> dict[str, Any]:
        import av

        recording, number = divmod(index, RECORDING_FRAMES)
        with av.open(f"{self.folder}/{recording}.mp4") as file:
            stream, seconds = file.streams.video[0], number / RATE
            file.seek(int(seconds / stream.time_base), stream=stream)
            frame = next(each for each in file.decode(stream) if each.time >= seconds - 1e-4)
            image = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)
        return {"image": self.crop(image.float() / 255), "index": index}


def video_frames(data: Data) -> DataLoader:
    return shuffled(Moments(data), batch_size=16)


class Clips(Dataset):
    """Sixteen frames from a random start, read with OpenCV."""

    def __init__(self, data: Data) -> None:
        self.folder = data.root / "clips"

    def __len__(self) -> int:
        return CLIPS * CLIPS_A_VIDEO

    def __getitem__(self, index: int) -> torch.Tensor:
        import cv2

        capture, frames = cv2.VideoCapture(f"{self.folder}/{index % CLIPS}.mp4"), []
        capture.set(cv2.CAP_PROP_POS_FRAMES, random.randrange(CLIP_FRAMES - CLIP_LENGTH))
        for _ in range(CLIP_LENGTH):
            frames.append(cv2.cvtColor(cv2.resize(capture.read()[1], (171, 128)), cv2.COLOR_BGR2RGB))
        capture.release()
        y, x = random.randrange(17), random.randrange(60)
        return torch.from_numpy(np.stack(frames)[:, y : y + 112, x : x + 112]).permute(3, 0, 1, 2).float() / 255


def video_clips(data: Data) -> DataLoader:
    return shuffled(Clips(data), batch_size=16)


@cache
def decoder_of(path: str) -> Any:
    import fsspec
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(fsspec.open(path).open(), seek_mode="approximate")


def camera_frame(path: str, number: int) -> torch.Tensor:
    return decoder_of(path).get_frames_at(indices=[number]).data[0]


class Cameras(Moments):
    """Two cameras' frames as bytes, each read on a thread by a decoder that stays open, as LeRobot does."""

    def __len__(self) -> int:
        return super().__len__() // 2

    def __getitem__(self, index: int) -> dict[str, Any]:
        episode, number = divmod(index, RECORDING_FRAMES)
        paths = [f"{self.folder}/{2 * episode + camera}.mp4" for camera in range(2)]
        with ThreadPoolExecutor(2) as pool:
            top, wrist = pool.map(camera_frame, paths, [number] * 2)
        return {"top": top, "wrist": wrist, "index": index}


def robot_cameras(data: Data) -> DataLoader:
    return shuffled(Cameras(data), batch_size=16, multiprocessing_context="spawn", persistent_workers=True)


def monai_volumes(data: Data, kind: str = "Dataset", **options: Any) -> DataLoader:
    import monai
    from monai import transforms as T

    monai.utils.set_determinism(0)
    both = ["image", "label"]
    steps = [
        T.LoadImaged(both),
        T.EnsureChannelFirstd(both),
        T.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
        T.CropForegroundd(both, "image", allow_smaller=True),
        T.Orientationd(both, "RAS", labels=None),
        T.Spacingd(both, (1.5, 1.5, 2.0), mode=("bilinear", "nearest")),
        T.RandCropByPosNegLabeld(both, "label", (96, 96, 96), num_samples=4, image_key="image"),
        T.RandFlipd(both, 0.5, 0),
        T.RandShiftIntensityd("image", 0.1, prob=1.0),
    ]
    files = [{name: f"{data.root}/scans/{name}{number}.nii.gz" for name in both} for number in range(SCANS)]
    dataset = getattr(monai.data, kind)(files, T.Compose(steps), **options)
    return monai.data.DataLoader(dataset, batch_size=2, shuffle=True, num_workers=2)


def monai_cache_dataset(data: Data) -> DataLoader:
    return monai_volumes(data, "CacheDataset", progress=False)


VIDEOS_AND_VOLUMES = {
    build.__name__: build for build in (video_frames, video_clips, robot_cameras, monai_volumes, monai_cache_dataset)
}
