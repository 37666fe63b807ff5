"""The contract of a source that speedtune reads by itself."""

import json
import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from speedtune.api import make_loader
from speedtune.cache.store import Cache
from speedtune.config import Config
from speedtune.samples.codecs import codec_for
from speedtune.samples.tree import leaves, part_at
from speedtune.sources.base import ReadableSource
from speedtune.testing.awkward_samples import assert_same

Open = Callable[[], ReadableSource]

_ROWS = np.array([4, 0, 2, 4])


class SourceContract:
    """A subclass gives the fixture `opened`: a function that opens the same five or more samples anew."""

    def test_samples_are_what_the_schema_says(self, opened: Open) -> None:
        source = opened()
        for sample in source.samples(np.arange(len(source))):
            assert all(
                any(path[: len(each.path)] == each.path for each in source.schema.fields) for path, _ in leaves(sample)
            )
            for field in source.schema.fields:
                part = part_at(sample, field.path)
                if field.kind == "tree":
                    continue
                leaf, _ = (codec := codec_for(part)).encode(part)
                assert codec.kind == field.kind or (codec.kind == "tensor" and field.kind in ("image", "boxes", "mask"))
                assert field.dtype in (None, leaf.dtype)
                if field.shape is not None:
                    assert all(side in (None, has) for side, has in zip(field.shape, leaf.shape, strict=True))

    def test_samples_come_in_the_order_asked_for_and_are_the_callers_own(self, opened: Open) -> None:
        source, everything = opened(), opened().samples(np.arange(5))
        for _, leaf in leaves(source.samples(_ROWS)):
            if isinstance(leaf, torch.Tensor | np.ndarray):
                leaf[...] = 77
        assert_same(source.samples(_ROWS), [everything[row] for row in _ROWS])

    def test_a_part_has_those_samples_and_leaves_the_whole_alone(self, opened: Open) -> None:
        source, untouched = opened(), opened()
        part = source.take(_ROWS)
        assert (len(part), len(source.sample(3)), len(source)) == (4, 3, len(untouched))
        assert_same(part.samples(np.arange(4)), untouched.samples(_ROWS))
        assert_same(source.samples(_ROWS), untouched.samples(_ROWS))

    def test_keys_repeat_and_the_digest_tells_samples_apart(self, opened: Open) -> None:
        source, again = opened(), opened()
        assert (json.dumps(source.identity()), source.digest()) == (json.dumps(again.identity()), again.digest())
        parts = [source.take(np.array(rows)).digest() for rows in ([0, 1], [1, 0], [0, 2])]
        assert len({source.digest(), *parts}) == 4

    def test_it_reaches_a_trials_process(self, opened: Open) -> None:
        source = opened()
        expected = source.samples(_ROWS)
        assert_same(pickle.loads(pickle.dumps(source)).samples(_ROWS), expected)

    def test_every_way_of_reading_it_agrees(self, opened: Open, tmp_path: Path) -> None:
        source = opened()
        assert (source.labels.dtype, len(source.labels)) == (np.int64, len(source))
        if stored := source.records or source.files:
            assert list(map(len, stored.read(_ROWS))) == stored.file_sizes[_ROWS].tolist()
        if images := source.images:
            sizes = images.survey(Cache(tmp_path)).sizes
            for row, pixels in zip(_ROWS.tolist(), images.pixels(_ROWS), strict=True):
                one = images.load(row)
                assert pixels.shape == (*sizes[row], images.channels)
                assert_same(np.asarray(pixels), np.atleast_3d(one if images.form == "pil" else one.permute(1, 2, 0)))
        assert source.images or source.records

    def test_a_copy_of_it_gives_the_same_batches(self, opened: Open, tmp_path: Path) -> None:
        """A source with chunks is shuffled by those, and so is compared in its own order."""

        def epoch(layout: str) -> list[object]:
            config = Config(library="torch", layout=layout, batch_size=1, num_workers=0)
            with make_loader(opened(), config, cache_dir=tmp_path, seed=0, shuffle=opened().chunks() is None) as loader:
                return list(loader)

        in_place = epoch("source")
        assert len(in_place) == len(opened())
        assert_same(epoch("decoded"), in_place)
