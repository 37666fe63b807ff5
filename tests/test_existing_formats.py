"""WebDataset shards and Deep Lake datasets as sources."""

import pytest
from helpers import LIBRARIES, SMALL, assert_one_epoch, config_for, numbers_of, snapshot, studies
from samples import labelled_files, write_lake, write_shards, write_tar

import speedtune
from speedtune import InputError, make_loader
from speedtune.cache.store import Cache
from speedtune.sources.resolve import open_source
from speedtune.testing.pictures import COUNT, numbers_in


@pytest.mark.parametrize("workers", [0, 2, 5])
def test_webdataset_reads_shards_in_place(numbered, tmp_path, workers):
    pattern = write_shards(tmp_path / "mes données", numbered)
    config = config_for("webdataset", num_workers=workers)
    with make_loader(pattern, config) as loader:
        assert loader.config.layout == "source"
        assert assert_one_epoch(loader) != assert_one_epoch(loader)
    assert_one_epoch(make_loader(pattern, config, classes=[1, "4"], shuffle=False), [1, 4])
    assert Cache().entries() == []


@pytest.mark.parametrize("library", LIBRARIES)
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
    with pytest.raises(InputError, match=r"a\.tar, image 2: it is empty"):
        make_loader(path, config_for("webdataset"))
    ((images, labels),) = make_loader(path, config_for("webdataset"), skip_bad=True, shuffle=False)
    assert (numbers_in(images), labels.tolist()) == ([0, 1], [3, 4])


def test_shards_that_cannot_be_read_say_why(tmp_path):
    whole = [("a.jpg", b"x" * 600), ("a.cls", b"1"), ("b.jpg", b"x"), ("b.cls", b"1")]
    cases = {
        write_tar(tmp_path / "captions.tar", [("a.jpg", b"x"), ("a.txt", b"a dog")]): r"'a' has \.jpg, \.txt.*your own",
        write_tar(tmp_path / "packed.tar.gz", whole): "compressed",
    }
    for length in (700, 2560):  # inside a file, and just before a header
        (cut := tmp_path / f"cut{length}.tar").write_bytes(
            write_tar(tmp_path / "whole.tar", whole).read_bytes()[:length]
        )
        cases[cut] = "damaged"
    for path, message in cases.items():
        with pytest.raises(InputError, match=message):
            open_source(path, Cache())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["image", "bytes", "array"])
def test_deep_lake_reads_its_dataset_in_place(numbered, tmp_path, kind):
    lake = write_lake(tmp_path / "lake", numbered, kind)
    before = snapshot(lake)
    for workers in (0, 2):
        with make_loader(lake, config_for("deeplake", num_workers=workers), classes="class0,class3") as loader:
            assert loader.config.layout == "source"
            assert_one_epoch(loader, [0, 3])
    assert Cache().entries() == []
    assert_one_epoch(make_loader(lake, config_for("webdataset")))
    assert snapshot(lake) == before


@pytest.mark.slow
def test_a_changed_deep_lake_dataset_is_not_served_from_an_old_copy(numbered, tmp_path):
    lake, config = write_lake(tmp_path / "lake", numbered), config_for("torch", layout="decoded")
    make_loader(lake, config).close()
    import deeplake

    dataset = deeplake.open(str(lake))
    dataset[0]["pictures"] = labelled_files(numbered, mixed=False)[9][0]
    dataset.commit()
    assert numbers_of(make_loader(lake, config, shuffle=False))[:2] == [9, 1]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["webdataset", "deeplake"])
def test_tuning_tries_a_librarys_own_format_in_place(numbered, tmp_path, library):
    data = (write_shards if library == "webdataset" else write_lake)(tmp_path / "data", numbered)
    best = speedtune.tune(data, **{**SMALL, "libraries": library, "num_workers": 1, "trials": 4})
    assert (library, "source") in {(t.params["library"], t.params["layout"]) for t in studies()[0].trials if t.value}
    assert_one_epoch(speedtune.load_best(data).loader())
    assert best._record.left_out == {}
