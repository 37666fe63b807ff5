"""WebDataset shards as a source."""

import gzip
import io
import lzma
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from helpers import SMALL, assert_one_epoch, config_for, further, needs, torch_and
from PIL import Image
from samples import labelled_files, write_shards, write_tar
from tabular import assert_captioned, caption_of, in_order, numbered_rows, write_captioned_shards
from torchvision import transforms as T

import speedtune
from speedtune import InputError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source
from speedtune.testing.pictures import COUNT, numbers_in


@pytest.mark.parametrize("workers", [0, further(2), 5])
def test_webdataset_reads_shards_in_place(numbered, tmp_path, workers):
    pattern = write_shards(tmp_path / "mes données", numbered)
    config = config_for("webdataset", num_workers=workers)
    with make_loader(pattern, config) as loader:
        assert loader.config.layout == "source"
        assert assert_one_epoch(loader) != assert_one_epoch(loader)
    assert_one_epoch(make_loader(pattern, config, classes=[1, "4"], shuffle=False), [1, 4])
    assert Cache().entries() == []


@pytest.mark.parametrize("library", torch_and("torchdata", "webdataset", "squirrel"))
def test_every_library_can_be_fed_from_shards(numbered, tmp_path, library):
    assert_one_epoch(make_loader(write_shards(tmp_path, numbered), config_for(library, layout="encoded")))


def test_shards_are_named_by_pattern_folder_or_file(numbered, tmp_path):
    write_shards(tmp_path / "s", numbered)
    counts = [
        len(open_source(tmp_path / name, Cache()))
        for name in ("s", "s/*.tar", "s/shard-00{0,1}.tar", "s/shard-001.tar")
    ]
    assert counts == [COUNT, COUNT, 67, 7]
    for name, message in [
        ("{000..003}", r"shard-003\.tar: No such file"),
        ("{0..99999999}", "limit"),
        ("{0", "braces"),
    ]:
        with pytest.raises(InputError, match=message):
            open_source(tmp_path / f"s/shard-{name}.tar", Cache())


def test_shards_sorted_by_class_bring_a_warning(numbered, tmp_path, recwarn):
    make_loader(write_shards(tmp_path / "mixed", numbered), config_for("webdataset"))
    pattern = write_shards(tmp_path / "sorted", numbered, mixed=False)
    make_loader(pattern, config_for("webdataset", layout="encoded"))
    assert not [each for each in recwarn if "sorted" in str(each.message)]
    with pytest.warns(UserWarning, match="sorted by class"):
        make_loader(pattern, config_for("webdataset"))


def test_junk_in_a_shard_is_ignored_and_a_bad_image_is_named_or_skipped(numbered, tmp_path):
    (one, _), (two, _), *_ = labelled_files(numbered, mixed=False)
    members = [("./._a.jpg", b"x"), ("./a.jpg", one), ("./._a.cls", b"x"), ("./a.cls", b"3\n"), ("README", b"")]
    members += [("b.cls", b"1"), ("b.jpg", b""), ("c.v1.JPG", two), ("c.id", b"8123"), ("c.json", b'{"label": 4}')]
    path = write_tar(tmp_path / "a.tar", members)
    with pytest.raises(InputError, match=r"a\.tar, sample 2: it is empty"):
        make_loader(path, config_for("webdataset"))
    ((images, labels),) = make_loader(path, config_for("webdataset"), skip_bad=True, shuffle=False)
    assert (numbers_in(images), labels.tolist()) == ([0, 1], [3, 4])


@pytest.mark.parametrize(
    ("library", "layout"),
    [("webdataset", "source"), ("torch", "source"), ("torchdata", "decoded"), ("torch", "encoded")],
)
def test_images_with_captions(numbered, tmp_path, library, layout):
    assert_captioned(make_loader(write_captioned_shards(tmp_path, numbered), config_for(library, layout=layout)))


def test_a_label_wins_over_a_caption_which_is_named_and_comes_on_request(numbered, tmp_path):
    path = write_captioned_shards(tmp_path, numbered, with_labels=True)
    assert_one_epoch(make_loader(path, config_for("torch")))
    assert "Left out: txt" in open_source(path, Cache()).notes[0]
    captions, labels, images = in_order(path, columns="txt, cls, JPG")[0]
    assert [(caption_of(n), label) for n, _, label in numbered_rows(numbered)[:24:3]] == list(
        zip(captions, labels.tolist(), strict=True)
    )
    assert list(map(caption_of, numbers_in(images))) == list(captions)


def test_arrays_audio_masks_and_json(tmp_path):
    needs(find_spec("soundfile"), "soundfile is needed")
    import soundfile

    members = []
    for number in range(3):
        parts = {ending: io.BytesIO() for ending in ("jpg", "seg.png", "npy", "wav")}
        Image.new("RGB", (8, 6), (number, 0, 0)).save(parts["jpg"], "JPEG")
        Image.new("P", (8, 6), number).save(parts["seg.png"], "PNG")
        np.save(parts["npy"], np.full((2, 2), number, np.float32))
        soundfile.write(parts["wav"], np.full(10 + number, 0.5), 8000, format="WAV")
        members += [(f"{number}.{ending}", content.getvalue()) for ending, content in parts.items()]
        members += [(f"{number}.json", b'{"tags": [%d]}' % number)]
    path = write_tar(tmp_path / "a.tar", members)
    with pytest.raises(InputError, match=r"the image could be jpg or seg\.png.*columns="):
        open_source(path, Cache())
    ((images, masks, arrays, sounds, about),) = in_order(path, columns=["jpg", "seg.png", "npy", "wav", "json"])
    assert (images.shape, masks.shape, arrays[:, 0, 0].tolist()) == ((3, 3, 6, 8), (3, 6, 8), [0, 1, 2])
    assert [(frames.shape, rate) for frames, rate in sounds] == [((1, 10 + number), 8000) for number in range(3)]
    assert list(about) == [{"tags": [number]} for number in range(3)]
    ((arrays,),) = in_order(path, columns="npy")
    assert arrays.dtype == torch.float32 and arrays.shape == (3, 2, 2)


@pytest.mark.parametrize(("ending", "compress"), [("gz", gzip.compress), ("xz", lzma.compress)])
@pytest.mark.parametrize(("library", "layout"), [("webdataset", "source"), ("torch", "source"), ("torch", "decoded")])
def test_compressed_shards(numbered, tmp_path, ending, compress, library, layout):
    for path in list(write_captioned_shards(tmp_path / "shards", numbered).iterdir()):
        path.with_name(f"{path.name}.{ending}").write_bytes(compress(path.read_bytes()))
        path.unlink()
    assert_captioned(make_loader(tmp_path / "shards", config_for(library, layout=layout)))


def test_a_collate_fn_tokenises(numbered, tmp_path):
    def collate(samples):
        images, captions = zip(*samples, strict=True)
        return {"pixels": torch.stack(images), "ids": torch.tensor([int(each.split()[-1]) for each in captions])}

    keywords = {"transform": T.ToTensor(), "collate_fn": collate}
    for batch in make_loader(
        write_captioned_shards(tmp_path, numbered), config_for("torch", layout="decoded"), **keywords
    ):
        assert numbers_in(batch["pixels"]) == batch["ids"].tolist()


@pytest.mark.parametrize("length", [10_000, 10_240, 9_300])
def test_a_cut_shard_is_named_or_its_whole_samples_are_used(numbered, tmp_path, length):
    folder = write_captioned_shards(tmp_path / "shards", numbered)
    (folder / "1.tar").write_bytes((folder / "1.tar").read_bytes()[:length])
    with pytest.raises(InputError, match=r"1\.tar, sample \d+: the shard is cut(.|\n)*skip_bad"):
        open_source(folder, Cache())
    with make_loader(folder, config_for("webdataset"), skip_bad=True) as loader:
        assert 60 < len(numbers := assert_captioned(loader, whole=False)) < COUNT
        assert len(set(numbers)) == len(numbers)
    assert "1 row of" in open_source(folder, Cache(), skip_bad=True).notes[0]


def test_a_sample_that_lacks_a_key_is_named_or_skipped(numbered, tmp_path):
    (_, image, _), *_ = numbered_rows(numbered)
    path = write_tar(
        tmp_path / "a.tar", [("a.jpg", image), ("a.txt", b"a"), ("b.jpg", image), ("c.jpg", image), ("c.txt", b"\xff")]
    )
    with pytest.raises(InputError, match=r"a\.tar, sample 2: its txt is missing.*\n.*sample 3: its txt cannot be read"):
        open_source(path, Cache())
    assert [list(captions) for _, captions in in_order(path, skip_bad=True)] == [["a"]]
    with pytest.raises(InputError, match=r"text.*txt"):
        open_source(path, Cache(), columns="jpg,text")


@pytest.mark.slow
def test_from_the_shell(numbered, tmp_path, run):
    path = write_captioned_shards(tmp_path / "shards", numbered, with_labels=True)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (SMALL | {"num_workers": 0}).items()]
    status, summary, _ = run("optimize", "--dataset", path, "--columns", "jpg,txt", *flags)
    assert (status, "Left out: label" in summary, "columns=" in summary) == (0, True, True), summary
    assert run("best", "--dataset", path, "--columns", "jpg,txt")[0] == 0
    assert_captioned(speedtune.load_best(path, columns=["jpg", "txt"]).loader())
    with pytest.raises(speedtune.NotTunedError):
        speedtune.load_best(path)


def test_compressed_members_arrive_as_webdataset_decodes_them(tmp_path):
    import webdataset

    with webdataset.TarWriter(str(path := tmp_path / "a.tar")) as shard:
        for number in range(3):
            sample = {"png.gz": np.full((4, 4, 3), number, np.uint8), "txt.gz": "héllo", "json.gz": {"a": [number]}}
            shard.write({"__key__": str(number), "cls.gz": number, **sample})
    names = ["png.gz", "txt.gz", "json.gz", "cls.gz"]
    wanted = list(webdataset.WebDataset(str(path), shardshuffle=False).decode("pil").to_tuple(*names))
    for library in ("torch", "webdataset"):
        with make_loader(
            path, config_for(library, num_workers=0), shuffle=False, columns=names, collate_fn=list
        ) as loader:
            got = [sample for batch in loader for sample in batch]
        assert [(image.tobytes(), *rest) for image, *rest in got] == [(x.tobytes(), *rest) for x, *rest in wanted]


def test_a_cut_compressed_member_costs_only_its_sample(tmp_path):
    whole = gzip.compress(b"text")
    write_tar(path := tmp_path / "a.tar", [("a.txt.gz", whole), ("b.txt.gz", whole[:-9]), ("c.txt.gz", whole)])
    with pytest.raises(InputError, match=r"sample 2: its txt\.gz cannot be read .*its key is 'b'"):
        in_order(path)
    assert [list(texts) for (texts,) in in_order(path, skip_bad=True)] == [["text", "text"]]


def test_the_splits_of_a_folder_of_shards_are_kept_apart(tmp_path):
    for split in ("train", "validation"):
        write_tar(tmp_path / f"photos-{split}-0000.tar", [("a.txt", split.encode())])
    for split in (None, "validation"):
        assert in_order(tmp_path, split=split, collate_fn=list) == [[(split or "train",)]]
