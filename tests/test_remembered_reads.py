"""Reads beneath a `__getitem__` that draws first, so that nothing else of it can be kept."""

import io
import random

import cv2
import numpy as np
import pytest
import soundfile
import torch
import torchvision
from PIL import Image, ImageDraw, ImageFile, ImageOps
from reusing import COUNT, Pair, let_files_settle, of, picture, write_pictures
from torchvision import transforms as T
from torchvision.transforms import v2

from speedtune.testing.pictures import write_awkward

pytestmark = pytest.mark.slow


def from_a_file(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def write_sound(path, number):
    soundfile.write(path, np.sin(np.arange(4000) * (number + 1)) / 2, 16000)


def write_picture(path, number):
    picture(number).save(path)


READS = {
    "Pillow, path": ("jpg", write_picture, lambda path: Image.open(path)),
    "Pillow, file": ("png", write_picture, from_a_file),
    "Pillow, bytes": ("jpg", write_picture, lambda path: Image.open(io.BytesIO(path.read_bytes())).convert("L")),
    "cv2.imread": ("jpg", write_picture, lambda path: cv2.imread(str(path))),
    "cv2.imdecode": ("png", write_picture, lambda path: cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)),
    "read_image": ("png", write_picture, lambda path: torchvision.io.read_image(str(path)).numpy()),
    "decode_image": (
        "jpg",
        write_picture,
        lambda path: torchvision.io.decode_image(torchvision.io.read_file(path)).numpy(),
    ),
    "npy": ("npy", lambda path, number: np.save(path, picture(number)), lambda path: np.load(path)),
    "npz": ("npz", lambda path, number: np.savez_compressed(path, x=picture(number)), lambda path: np.load(path)["x"]),
    "soundfile": ("flac", write_sound, lambda path: soundfile.read(path, dtype="float32")[0]),
}


def at_random(paths, read):
    def sample(index):
        values = np.asarray(read(random.choice(paths)))
        if values.flags.writeable:
            values //= 2
        return values.copy()

    return of(sample)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("suffix", "write", "read"), READS.values(), ids=READS)
def test_a_read_is_remembered_until_its_file_changes(suffix, write, read, tmp_path):
    paths = [tmp_path / f"{number}.{suffix}" for number in range(2)]
    for number, path in enumerate(paths):
        write(path, number)
    let_files_settle()
    pair = Pair(lambda: at_random(paths, read), "reads")
    pair.epochs()
    table = pair.ours.readers.job.reuse.reuser.table
    assert pair.findings.reads and table.puts == 2
    write(paths[1], 7)
    let_files_settle()
    pair.epoch()
    assert table.puts == 3


def test_a_remembered_image_is_not_decoded_or_resized_again(tmp_path, monkeypatch):
    paths, decoded, load = write_pictures(tmp_path), [], ImageFile.ImageFile.load
    transform = T.Compose([T.Resize(24), T.RandomCrop(16), T.PILToTensor()])
    pair = Pair(lambda: of(lambda index: transform(Image.open(paths[index]).convert("RGB"))), "reads")
    pair.epochs(2)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.append(bool(image.tile)) or load(image))
    list(pair.ours)
    assert sum(decoded) <= 2
    assert pair.ours.readers.job.reuse.reuser.table.size < COUNT * 24 * 40 * 3


def drawn_on(image):
    ImageDraw.Draw(image := image.convert("RGB")).line((0, 0, 20, 20), "red")
    return image


def thumbnail(image):
    image.thumbnail((20, 20))
    return image


def pasted(image):
    (canvas := Image.new("RGB", (64, 64))).paste(image, (random.randrange(9), 3))
    return canvas


USES = {
    "as it is": lambda image: image,
    "turned": lambda image: ImageOps.exif_transpose(image).convert("RGB").rotate(random.random()),
    "random size": lambda image: image.convert("RGB").resize((random.randint(8, 12), 9)),
    "outside": lambda image: image.convert("L").crop((-3, 2, 20, 300)).transpose(Image.Transpose.ROTATE_90),
    "drawn on": drawn_on,
    "thumbnail": thumbnail,
    "pasted": pasted,
    "split": lambda image: image.split()[0],
}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    paths = sorted(write_awkward(tmp_path_factory.mktemp("awkward")).glob("two/*"))
    let_files_settle()
    return [path for path in paths if path.stem != "large"]


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_every_kind_of_image_behaves_as_pillows_own(use, awkward):
    def sample(index):
        image = Image.open(awkward[index % len(awkward)])
        about = image.format, image.mode, image.size
        image = use(image)
        return about, image.mode, image.size, image.tobytes(), image.getpalette()

    Pair(lambda: of(sample), "reads", collate_fn=list).epochs()


def test_the_users_process_is_left_as_it_was(tmp_path):
    def watched():
        return Image.open, cv2.imread, np.load, open, io.open, T.functional.to_tensor, random.Random.seed

    paths, before = write_pictures(tmp_path), watched()
    pair = Pair(lambda: of(lambda index: Image.open(paths[index]).convert("RGB")), "reads", collate_fn=list)
    for _ in range(2):
        for batch in pair.ours:
            assert watched() == before and {type(image) for image in batch} == {Image.Image}


def floats(module):
    last = [T.ToTensor()] if module is T else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return [*last, module.Normalize([0.5], [0.25])]


SWAPPED = {
    "crop": lambda module: [module.Resize(32), module.RandomCrop(24), module.RandomHorizontalFlip(), *floats(module)],
    "resized crop": lambda module: [module.RandomResizedCrop(24), module.RandomVerticalFlip(), *floats(module)],
    "augmented": lambda module: [
        module.Resize((24, 24)),
        module.RandomRotation(20),
        *floats(module),
        module.RandomErasing(),
    ],
}


@pytest.mark.parametrize(("module", "workers"), [(T, 2), (v2, 0)])
@pytest.mark.parametrize("steps", SWAPPED.values(), ids=SWAPPED)
def test_swapped_steps_give_the_same_pixels_for_the_same_draws(steps, module, workers, tmp_path):
    paths, transform = write_pictures(tmp_path), module.Compose(steps(module))

    def sample(index):
        image = Image.open(paths[index]).convert("RGB")
        return {"views": [transform(image), transform(image)], "label": index}

    pair = Pair(lambda: of(sample), "reads", workers, "compiled", atol=2.01 / 255 / 0.25)
    pair.epochs()
    assert "conversion to float" in pair.findings.swaps and pair.ours.config.options["engine"] == "compiled"


def test_a_swapped_steps_result_can_be_used_like_any_tensor():
    transform = T.Compose([T.RandomHorizontalFlip(), T.ToTensor()])

    def sample(index):
        tensor = transform(picture(index))
        tensor[0] += 1
        return tensor, tensor.numpy().sum(), torch.cat([tensor, transform(picture(0))]), transform(picture(1)).shape

    Pair(lambda: of(sample), "transforms", engine="compiled", atol=1e-2).epochs(2)
