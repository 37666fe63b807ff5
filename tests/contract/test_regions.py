"""Pure regions of the user's code: what is cached, what is left to run, and that nothing else shows."""

import functools
import random
import sys
import traceback
import warnings

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from observing import attempt, epochs, plainly
from oracle import assert_same, assert_same_calls, assert_same_script, scene, settled
from scipy import ndimage, signal
from torch.utils.data import DataLoader

from speedtune.adapters import fast_path, patches
from speedtune.cache.calls import CallCache
from speedtune.fastpath.scope import Scope

pytestmark = pytest.mark.usefixtures("kernels", "every_result_is_worth_storing")


def assert_same_regions(calls, *features):
    patches.adopt(calls)
    return assert_same_calls(calls, *features)


def signals(seed=0, shape=(4, 600)):
    return np.random.default_rng(seed).random(shape)


def write_volume(path, seed, shape=(48, 48, 48)):
    np.save(path, signals(seed, shape))
    return str(settled(path))


class Features:
    gain = 2.0

    def __init__(self):
        self.waves, self.window, self.calls = signals(), torch.hann_window(64), 0

    def __len__(self):
        return len(self.waves)

    def __getitem__(self, index):
        self.calls += 1
        smooth = signal.savgol_filter(self.waves[index], 9, 2) * self.gain
        spectrum = torch.stft(torch.from_numpy(smooth).float(), 64, window=self.window, return_complex=True).abs()
        start = random.randrange(9)
        return spectrum[:, start : start + 9].log(), self.calls


def test_a_region_follows_all_that_it_reads():
    def calls():
        dataset, seen = Features(), []
        edits = ["", "", "dataset.waves[1, 5] = 9", "dataset.window.mul_(2)", "dataset.gain = 3.0", "dataset.gain = 3"]
        for edit in [*edits, "dataset.waves = dataset.waves.astype('f4')", "dataset.gain = None", "del dataset.waves"]:
            exec(edit)
            seen += [attempt(dataset.__getitem__, index) for index in (0, 1, 9)]
        return seen

    assert_same_regions(calls, "regions", "hits")


def test_a_region_that_reads_a_file_follows_the_file(tmp_path):
    def normalised(path):
        volume = ndimage.zoom(np.load(path), 0.5, order=1)
        return (volume - volume.mean()) / volume.std()

    def calls():
        seen = [plainly(normalised(write_volume(tmp_path / "a.npy", seed))) for seed in (0, 0, 0, 1, 1, 0)]
        (tmp_path / "a.npy").unlink()
        return seen, attempt(normalised, str(tmp_path / "a.npy"))

    assert_same_regions(calls, "regions", "hits")


def test_a_patch_of_a_cached_volume_is_mapped_and_may_be_edited_and_kept(tmp_path, monkeypatch):
    path, mapped, map_pages = write_volume(tmp_path / "a.npy", 0), [], CallCache.map
    monkeypatch.setattr(CallCache, "map", lambda *arguments: mapped.append(1) or map_pages(*arguments))

    def patch_of(path):
        volume = np.clip(np.load(path), 0.1, 0.9) * 2
        x = random.randrange(volume.shape[0] - 8)
        return volume[x : x + 8, :8]

    def calls():
        patches = [patch_of(path) for _ in range(6)]
        patches[0][...] = 0
        return plainly(patches), [each.flags.owndata for each in patches]

    assert_same_regions(calls, "regions", "hits")
    assert mapped


def test_a_decode_with_a_fixed_resize_stores_only_the_smaller_result(tmp_path):
    scene(np.random.default_rng(0), 600, 600).save(path := tmp_path / "photo.png")

    def thumbnail(path):
        return cv2.resize(cv2.imread(path), (32, 32))

    patches.adopt(thumbnail)
    cache, wanted = CallCache(tmp_path, None), plainly(thumbnail(str(settled(path))))
    with fast_path(scope := Scope(cache)):
        assert [plainly(thumbnail(str(path))) for _ in range(3)] == [wanted] * 3
    assert scope.counts["regions"] == 2
    assert cache.size < 2 * 32 * 32 * 3
    cache.close()


def a_view(data):
    rows = np.squeeze(data[1:2]).T
    return rows


def two_names(data):
    once = np.sqrt(data)
    twice, part = once, once[1:]
    return once, twice, part


def in_place(data):
    result = np.asarray(data)
    result *= 2
    return np.sum(result)


def with_out(data):
    return np.sqrt(data, out=data).sum()


def a_rare_name(data):
    result = np.abs(data)
    if result.sum() < 0:
        never = result * 2
    str(result)
    return never


def in_a_closure(data):
    result = np.cumsum(data)
    return (lambda: result)()


def in_a_loop(data):
    total = 0
    for row in range(3):
        total = np.sum(data[row]) + total
    return total


def with_locals(data):
    result = np.exp(data)
    unused = result * 2
    return sorted(locals())


@pytest.mark.parametrize(
    "function", [a_view, two_names, in_place, with_out, a_rare_name, in_a_closure, in_a_loop, with_locals]
)
def test_views_aliases_edits_and_names_stay_as_they_are(function):
    def call():
        result = function(data := signals())
        arrays = [each for each in (result if type(result) is tuple else [result]) if type(each) is np.ndarray]
        return result, data, [[(a is b, np.shares_memory(a, b)) for a in (data, *arrays)] for b in arrays]

    assert_same_regions(lambda: [attempt(call) for _ in range(3)])


def test_the_users_objects_properties_and_replaced_functions_run_each_time(monkeypatch):
    class Watched:
        @property
        def data(self):
            seen.append("property")
            return signals()

        def __array__(self, dtype=None, copy=None):
            seen.append("array")
            return signals()

        def sum(self):
            seen.append("sum")
            return 1

    def calls():
        seen.clear()
        watched = Watched()
        return plainly([read(watched), read_both(watched), read_median(signals())]), seen.copy()

    def read(watched):
        return np.exp(watched.data)

    def read_both(watched):
        return np.exp(watched) * watched.sum()

    def read_median(data):
        return np.median(data)

    seen, median = [], np.median
    monkeypatch.setattr(np, "median", functools.wraps(median)(lambda data: seen.append("median") or median(data)))
    assert not assert_same_regions(calls)["hits"]


def test_a_pandas_row_is_keyed_by_its_values():
    def read(frame, index):
        return np.log1p(frame.iloc[index].to_numpy()).cumsum()

    def calls():
        frame = pd.DataFrame(signals(shape=(3, 5)))
        before = [read(frame, index) for index in (0, 1)]
        frame.iloc[1, 2] = 7
        return plainly([before, [read(frame, index) for index in (0, 1)]])

    assert_same_regions(calls, "regions", "hits")


def test_settings_that_change_a_result_or_raise_are_in_the_key():
    def ratio(data):
        return np.log(data), torch.tensor(data.tolist())

    def calls():
        with np.errstate(all="ignore"):
            seen = [attempt(ratio, np.zeros(9)) for _ in range(3)]
            torch.set_default_dtype(torch.float64)
            seen.append(attempt(ratio, np.zeros(9)))
            torch.set_default_dtype(torch.float32)
        with np.errstate(all="raise"):
            return seen, attempt(ratio, np.zeros(9))

    assert_same_regions(calls, "regions")


def test_a_call_that_warns_does_so_each_time():
    def mean(data):
        return np.mean(data)

    def calls():
        with warnings.catch_warnings(record=True, action="always") as warned:
            return repr([mean(signals()[:rows]) for rows in (0, 1, 0, 1, 0)]), len(warned)

    assert_same_regions(calls, "regions")


def test_an_error_names_the_users_line_and_a_tracer_sees_every_line():
    def product(data):
        squared = np.square(data)
        return np.matmul(squared, data)

    def trace(frame, event, argument):
        lines.update([frame.f_lineno] * (frame.f_code.co_name == "product"))
        return trace

    def calls():
        with pytest.raises(ValueError) as raised:
            product(signals())
        product(signals(shape=(9, 9)))
        lines.clear()
        before, _ = sys.gettrace(), sys.settrace(trace)
        product(signals(shape=(9, 9)))
        sys.settrace(before)
        return traceback.extract_tb(raised.tb)[-1].line, sorted(lines)

    lines = set()
    assert_same_regions(calls, "regions")


def pad_and_transform(waves):
    stacked = np.stack(waves)
    return torch.from_numpy(np.abs(np.fft.rfft(stacked)))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_and_a_collate_fn_under_enable_and_their_code_afterwards(workers):
    def job():
        loaders = DataLoader(Features(), 2, True, num_workers=workers), DataLoader(signals(), 2, **collating)
        return [epochs(loader, 12) for loader in loaders]

    collating, code = {"collate_fn": pad_and_transform, "num_workers": workers}, Features.__getitem__.__code__
    assert_same(job, "regions", "hits")
    assert Features.__getitem__.__code__ is code


SCRIPT = """
import random, sys
import numpy as np, torch
from scipy import ndimage
from observing import epochs, save, seed_all

class Volumes(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        volume = ndimage.gaussian_filter(np.load(sys.argv[1]), 2 + index % 3)
        return volume[random.randrange(9)]

if __name__ == "__main__":
    seed_all()
    spawned = {"multiprocessing_context": "spawn", "persistent_workers": True}
    save(epochs(torch.utils.data.DataLoader(Volumes(), 2, num_workers=1, **spawned)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--check",)])
def test_a_spawned_worker_of_a_script_has_regions(tmp_path, flags):
    assert_same_script(tmp_path, SCRIPT, write_volume(tmp_path / "a.npy", 0), features={"regions"}, flags=flags)


def test_numpy_still_computes_in_the_memory_of_a_nameless_array(tmp_path):
    path, mean = write_volume(tmp_path / "a.npy", 0), signals(1, (48, 48, 48))

    def read():
        return np.load(path).T.astype(float) * 2

    def calls():
        centred = (read() - mean).clip(-1, 1)
        scaled = np.asarray(read()) * mean
        return plainly([centred, scaled])

    assert_same_regions(calls, "regions")


def test_a_nameless_value_is_dropped_with_its_statement():
    class Handle(list):
        def __del__(self):
            events.append("closed")

    def calls():
        events.clear()
        wave = Handle([signals()])[0].astype(np.float32)
        events.append(plainly(wave))
        return events[:]

    events = []
    assert_same_regions(calls)


def test_a_local_that_only_a_query_names_keeps_its_value():
    frame, waves = pd.DataFrame({"level": range(9)}), signals()

    def level_of():
        level = int(np.sort(waves).mean() * 8)  # noqa: F841
        return len(frame.query("level < @level"))

    assert_same_regions(lambda: [level_of() for _ in range(3)])


@pytest.mark.parametrize(
    ("switch", "usual"), [(cv2.ipp.setUseIPP, cv2.ipp.useIPP()), (torch.set_flush_denormal, False)]
)
def test_a_result_that_was_made_with_other_arithmetic_is_not_served(switch, usual):
    waves = signals(shape=(300, 300)).astype(np.float32)

    def resized():
        larger = cv2.resize(waves, (331, 333), interpolation=cv2.INTER_CUBIC)
        return larger, larger * np.float32(1e-20) * np.float32(1e-20)

    def calls():
        seen = []
        for value in [usual] * 4 + [not usual, usual]:
            switch(value)
            seen.append(attempt(resized))
        return seen

    assert_same_regions(calls, "regions")


def test_a_region_may_read_a_slice_of_several_axes():
    waves = signals()

    def smooth(row):
        return signal.savgol_filter(waves[row, ::2], 9, 2)

    assert_same_regions(lambda: [attempt(smooth, row) for row in (0, 1) * 3], "regions", "hits")


def test_a_result_that_was_made_under_other_filters_or_kernels_is_not_served():
    waves = signals(shape=(300, 300)).astype(np.float32)

    def logarithm():
        return np.log(cv2.GaussianBlur(waves, (7, 7), 2) - 0.5)

    def calls():
        seen = []
        with warnings.catch_warnings():
            for action, is_optimised in [*[("error", True), ("ignore", True)] * 3, ("ignore", False)]:
                warnings.simplefilter(action)
                cv2.setUseOptimized(is_optimised)
                seen.append(attempt(logarithm))
        cv2.setUseOptimized(True)
        return seen

    assert_same_regions(calls, "regions")


def test_a_result_keeps_all_of_its_type():
    waves, kinds = signals(), [np.dtype("i1", metadata={"enum": {"cat": 0}}), np.dtype(np.longlong)]

    def rounded(kind):
        return np.sort(waves).astype(kind)

    assert_same_regions(lambda: [(each.dtype.metadata, each.dtype.char) for each in map(rounded, kinds * 3)])


def test_an_input_that_warns_as_it_is_read_warns_once_and_at_the_users_line():
    rows = torch.rand(4, 600)

    def roots(mask):
        return torch.sqrt(rows[mask])

    def calls():
        masks = [torch.ones(4, dtype=dtype) for dtype in (torch.bool, torch.uint8) * 3]
        with warnings.catch_warnings(record=True, action="always") as warned:
            results = [plainly(roots(mask)) for mask in masks]
        assert len(warned) == 3
        return results, [(each.filename, each.lineno) for each in warned]

    assert_same_regions(calls, "regions")


def test_text_follows_the_print_options():
    def shown(data):
        squared = np.square(data)
        return str(squared[0, :2]), f"{torch.from_numpy(squared)[0, :2]}"

    def calls():
        seen = []
        for ours, torchs in [(8, 4)] * 3 + [(2, 4), (8, 2), (8, 4)]:
            torch.set_printoptions(precision=torchs)
            with np.printoptions(precision=ours):
                seen.append(shown(signals()))
        return seen

    assert_same_regions(calls, "regions", "hits")


def test_numpys_error_handler_is_called_each_time():
    def logarithm(data):
        return np.log(data - 0.5)

    def calls():
        handled = []
        for mode in ["ignore"] * 3 + ["call"] * 3:
            with np.errstate(invalid=mode, call=lambda *error: handled.append(error)):
                logarithm(signals())
        return handled

    assert_same_regions(calls, "regions")


def test_a_region_follows_settings_that_a_class_holds():
    class Defaults:
        sigma = 1

    class Chosen(Defaults):
        pass

    def smooth(data):
        return ndimage.gaussian_filter(data, Chosen.sigma)

    def calls():
        class Drawn:
            def __get__(self, *_):
                return random.random()

        seen = []
        for Defaults.sigma in (1, 1, 1, 2, Drawn(), Drawn(), 1):
            seen.append(plainly(smooth(signals())))
        return seen

    assert_same_regions(calls, "regions", "hits")
