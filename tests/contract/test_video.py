"""Video readers give their library's frames, after any series of seeks and reads, in files of every awkward kind."""

import gc
import io
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product

import av
import cv2
import fsspec
import numpy as np
import psutil
import pytest
import torch
from observing import attempt, epochs, plainly
from oracle import assert_same, assert_same_calls, assert_same_script
from torch.utils.data import DataLoader
from torchcodec import samplers
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2
from videos import FRAMES, KINDS, decord, write_video

from speedtune.adapters import fast_path
from speedtune.cache.calls import CallCache
from speedtune.fastpath.scope import Scope

pytestmark = pytest.mark.usefixtures("files_settle_at_once")
SEEDS = int(os.environ.get("VIDEO_SEEDS", "12"))


@pytest.fixture(scope="module", params=KINDS)
def video(request, tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / request.param)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "b_frames.mp4")


def assert_same_walks(walk, path, folder, feature):
    """Take random walks through one cache, so that each finds what the others have left. Then take them again."""
    wanted = [walk(path, random.Random(seed)) for seed in range(SEEDS)]
    with fast_path(scope := Scope(CallCache(folder, None))):
        for seed in [*range(SEEDS)] * 2:
            assert walk(path, random.Random(seed)) == wanted[seed], seed
    scope.cache.close()
    return scope.counts[feature]


def pyav_walk(path, rng):
    conversions = [
        lambda frame: frame.to_ndarray(format="rgb24"),
        lambda frame: frame.to_image(),
        lambda frame: frame.to_ndarray(),
        lambda frame: frame.reformat(48, 32).to_rgb().to_ndarray(),
    ]
    seen, kept = [], []
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        if rng.random() < 0.3:
            stream.thread_type = "AUTO"
        seen += [file.duration, stream.frames, stream.average_rate, stream.codec_context.width, len(file.streams)]
        for _ in range(rng.randint(1, 4)):
            seconds, how = rng.uniform(-0.1, 3), rng.random()
            if how < 0.6:
                seen.append(attempt(file.seek, int(seconds / stream.time_base), stream=stream))
            elif how < 0.9:
                seen.append(attempt(file.seek, int(seconds * av.time_base), any_frame=how > 0.86))
            try:
                for frame in islice(file.decode(video=0), rng.choice([1, 5, 20, 70])):
                    seen.append((frame.pts, frame.dts, frame.time, frame.key_frame, frame.format.name))
                    if (chance := rng.random()) < 0.4:
                        seen.append(attempt(rng.choice(conversions), frame))
                    elif chance < 0.5:
                        kept.append(frame)
                    elif chance < 0.503:
                        seen += [frame.planes[0].width, file.format.name]
            except av.FFmpegError as error:
                seen.append(plainly(error))
    seen += [attempt(getattr, stream, name) for name in rng.choices([[], ["width", "frames"]], [5, 1])[0]]
    return seen + [attempt(conversions[0], frame) for frame in reversed(kept)]


def opencv_walk(path, rng):
    capture, seen = cv2.VideoCapture(str(path)), []
    seen += [capture.isOpened(), capture.get(cv2.CAP_PROP_FRAME_COUNT), capture.get(cv2.CAP_PROP_FPS)]
    for _ in range(rng.randint(1, 4)):
        if (how := rng.random()) < 0.85:
            seen.append(capture.set(cv2.CAP_PROP_POS_FRAMES, rng.randrange(FRAMES + 2)))
        elif how < 0.9:
            seen.append(capture.set(cv2.CAP_PROP_POS_MSEC, rng.uniform(0, 2000)))
        for _ in range(rng.choice([0, 1, 6, 20])):
            seen.append(attempt(rng.choices([capture.read, capture.grab, capture.retrieve], [8, 2, 1])[0]))
            if rng.random() < 0.3:
                seen += [capture.get(cv2.CAP_PROP_POS_FRAMES), capture.get(cv2.CAP_PROP_POS_MSEC)]
    capture.release()
    return [*seen, capture.isOpened(), attempt(capture.read)]


def some_indices(rng):
    start, step = rng.randrange(FRAMES), rng.choice([1, 1, 3])
    return rng.choice([list(range(start, min(FRAMES, start + 12), step)), rng.choices(range(-2, FRAMES), k=3)])


def torchcodec_walk(path, rng):
    decoder = VideoDecoder(path, seek_mode=rng.choice(["exact", "approximate"]))
    calls = [
        lambda: vars(decoder.get_frames_at(some_indices(rng))),
        lambda: vars(decoder.get_frames_at(indices=torch.tensor(some_indices(rng)))),
        lambda: vars(decoder.get_frame_at(rng.randrange(FRAMES + 1))),
        lambda: [decoder[index] for index in some_indices(rng)],
        lambda: decoder[rng.randrange(FRAMES) :: 7],
        lambda: vars(decoder.get_frames_played_at([(n + rng.choice([0, 0.5])) / 30 for n in some_indices(rng)])),
        lambda: vars(decoder.get_frames_played_in_range(start := rng.uniform(0, 1.8), start + 0.1)),
        lambda: vars(decoder.get_frame_played_at(rng.uniform(0, 2))),
    ]
    return [attempt(call) for call in rng.choices(calls, [6, 2, 3, 3, 2, 4, 1, 0.3], k=8)]


def decord_walk(path, rng):
    reader = decord.VideoReader(str(path), num_threads=1, **rng.choice([{}, {}, {"width": 64, "height": 32}]))
    calls = [lambda: reader.get_batch(some_indices(rng)), lambda: reader[rng.randrange(FRAMES)], reader.next]
    calls.append(lambda: reader.seek(0) or reader.get_batch(some_indices(rng)))
    return [attempt(lambda call=call: call().asnumpy()) for call in rng.choices(calls, [6, 3, 0.5, 3], k=5)]


def test_pyav_gives_its_own_frames(video, tmp_path):
    assert assert_same_walks(pyav_walk, video, tmp_path, "pyav")


def test_opencv_gives_its_own_frames(video, tmp_path):
    can_decode = cv2.VideoCapture(str(video)).read()[0]  # The wheels have no decoder for AV1.
    assert bool(assert_same_walks(opencv_walk, video, tmp_path, "video_capture")) == can_decode


def test_torchcodec_gives_its_own_frames(video, tmp_path):
    assert assert_same_walks(torchcodec_walk, video, tmp_path, "video_decoder")


@pytest.mark.parametrize("name", [name for name in KINDS if name not in ("av1.mp4", "cut_end.mp4", "mpeg4.avi")])
def test_decord_gives_its_own_frames_in_the_files_that_it_reads_reliably(name, tmp_path):
    served = assert_same_walks(decord_walk, write_video(tmp_path / name), tmp_path, "decord")
    assert bool(served) != name.endswith(".avi")


def read_with_pyav(path, start, count=8):
    with av.open(path) as file:
        file.seek(start * av.time_base // 30)
        wanted = (frame for frame in file.decode(video=0) if frame.time >= start / 30 - 1e-4)
        return np.stack([frame.to_ndarray(format="rgb24") for frame in islice(wanted, count)])


def read_with_opencv(path, start, count=8):
    capture = cv2.VideoCapture(str(path))
    capture.set(cv2.CAP_PROP_POS_FRAMES, start)
    return np.stack([capture.read()[1] for _ in range(count)])


def read_with_torchcodec(path, start, count=8):
    return VideoDecoder(path)[start : start + count]


def read_with_decord(path, start, count=8):
    (reader := decord.VideoReader(str(path), num_threads=1)).seek(0)
    return reader.get_batch(range(start, start + count)).asnumpy()


READERS = [read_with_pyav, read_with_opencv, read_with_torchcodec, read_with_decord]


@pytest.mark.parametrize(("read", "name"), [*product(READERS, ["one_group.mp4"]), *product(READERS[:3], ["mjpeg.avi"])])
def test_a_clip_from_a_new_start_is_served_from_the_frames_of_others(read, name, tmp_path):
    wanted = plainly(read(path := write_video(tmp_path / name), 25))
    with fast_path(scope := Scope(CallCache(tmp_path, None))):
        read(path, 20), read(path, 28)
        scope.counts.clear()
        assert plainly(read(path, 25)) == wanted
    assert scope.counts["hits"] >= 7


def test_pyav_stores_the_planes_or_the_resized_frame_and_nothing_for_a_frame_that_is_passed(clip, tmp_path):
    def stored_by(**conversion):
        (folder := tmp_path / str(len(conversion))).mkdir()
        with fast_path(Scope(cache := CallCache(folder, None))), av.open(clip) as file:
            for frame in islice(file.decode(video=0), 0, None, 2):
                frame.to_ndarray(format="rgb24", **conversion)
        return cache.size / (FRAMES // 2)

    assert 100 * 66 * 1.5 < stored_by() < 100 * 66 * 1.8
    assert 32 * 20 * 3 < stored_by(width=32, height=20) < 100 * 66


@pytest.mark.parametrize("read", READERS[1:3])
def test_a_cache_with_room_for_half_the_videos_serves_about_half_the_clips(read, clip, tmp_path):
    paths, rng, whole = [], random.Random(0), 0
    for number in range(10):
        paths.append(write_video(tmp_path / f"{number}.mp4", f"-vf hue=h={30 * number} -pix_fmt yuv420p"))
    with fast_path(scope := Scope(CallCache(tmp_path, 5 * FRAMES * 100 * 66 * 3))):
        for turn in range(400):
            scope.counts.clear()
            read(paths[turn % 10], rng.randrange(2, FRAMES - 8))
            whole += turn >= 300 and scope.counts["hits"] == 8
    assert 30 <= whole <= 50


@pytest.mark.parametrize("read", READERS)
def test_a_video_that_is_written_again_is_read_anew(read, tmp_path):
    def calls():
        paths = (write_video(tmp_path / "h264.mkv", pattern=pattern) for pattern in ("testsrc2", "smptebars"))
        return [attempt(read, path, 3) for path in paths for _ in range(3)]

    assert_same_calls(calls, "hits", rounds=1)


@pytest.mark.parametrize("read", READERS)
def test_a_missing_or_broken_video_raises_the_librarys_error_and_no_descriptor_stays_open(read, clip, tmp_path):
    (broken := tmp_path / "broken.mp4").write_bytes(clip.read_bytes()[:200])

    def calls():
        return [attempt(read, path, 3)[0] for path in (broken, tmp_path / "missing.mp4", tmp_path, *[clip] * 20)]

    gc.collect()
    gc.disable()
    try:
        assert_same_calls(calls, "hits", rounds=2)
        assert str(clip) not in [each.path for each in psutil.Process().open_files()]
    finally:
        gc.enable()


def test_an_open_reader_keeps_its_video_when_the_file_is_deleted(clip, tmp_path):
    def calls():
        (path := tmp_path / "copy.mp4").write_bytes(clip.read_bytes())
        seen = [read(path, 0) for read in READERS[:2] * 2]
        capture, file = cv2.VideoCapture(str(path)), av.open(path)
        path.unlink()
        return plainly([seen, [capture.read() for _ in range(12)], [f.to_ndarray() for f in file.decode(video=0)]])

    assert_same_calls(calls, "pyav", "video_capture")


def test_pyavs_own_functions_take_the_frames_and_streams_and_see_edits(clip):
    def calls():
        with av.open(io.BytesIO(clip.read_bytes())) as file, av.open(written := io.BytesIO(), "w", "avi") as copy:
            stream, graph = file.streams.video[0], av.filter.Graph()
            seen = [isinstance(file, av.container.InputContainer), isinstance(stream, av.VideoStream)]
            frames = list(islice(file.decode(stream), 6))
            seen += [isinstance(frames[0], av.VideoFrame), frames[0].reformat() is frames[0]]
            seen += [frame.to_ndarray(format="bgr24") for frame in frames]
            (rgb := frames[0].to_rgb()).to_ndarray()[:9] = 7
            before = frames[1].to_rgb()
            frames[1].make_writable()
            frames[1].planes[0].update(bytes(frames[1].planes[0].buffer_size))
            seen += [rgb.to_image(), before.to_ndarray(), frames[1].to_ndarray(format="bgr24")]
            seen.append(av.video.reformatter.VideoReformatter().reformat(frames[2], 20, 10).to_ndarray())
            graph.link_nodes(graph.add_buffer(template=stream), graph.add("hflip"), graph.add("buffersink")).configure()
            graph.push(frames[3])
            copy.mux(copy.add_stream("mpeg4", 30, width=100, height=66).encode(frames[4]))
            return plainly([seen, graph.pull().to_ndarray(), written.getvalue(), next(file.decode(stream)).pts])

    assert_same_calls(calls, "pyav")


def test_torchcodec_is_served_from_any_source_with_any_layout(clip):
    def calls():
        data, seen = clip.read_bytes(), []
        settings = [{"dimension_order": "NHWC"}, {"transforms": [v2.Resize((20, 32))]}, {"output_dtype": torch.float32}]
        for options in [*settings, {"transforms": [v2.RandomCrop(20)]}]:
            with clip.open("rb") as file:
                for source in (file, data, io.BytesIO(data), torch.frombuffer(bytearray(data), dtype=torch.uint8)):
                    seen.append(plainly(vars(VideoDecoder(source, **options).get_frames_at([9, 2, 9]))))
        return seen

    assert assert_same_calls(calls, rounds=2)["video_decoder"] >= 3 * 4 * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_decoders_that_stay_open_are_served_on_the_users_threads(workers, tmp_path):
    paths = [write_video(tmp_path / name) for name in ("av1.mp4", "short_groups.mp4")]

    def job():
        decoders = {}

        def frames(path, index):
            if path not in decoders:
                decoders[path] = VideoDecoder(fsspec.open(path).open(), seek_mode="approximate")
            return decoders[path].get_frames_at([max(0, index - 1), index]).data

        def read(index):
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(frames, paths, [index] * 2))

        return epochs(DataLoader(range(0, FRAMES, 3), None, True, num_workers=workers, collate_fn=read), 4)

    assert_same(job, "video_decoder")


@pytest.mark.parametrize("read", READERS)
def test_a_check_makes_every_read_both_ways(read, clip):
    def job():
        return epochs(DataLoader([2, 20, 22, 40], None, True, collate_fn=lambda start: read(clip, start)))

    assert_same(job, "hits", check=True)


LATE_IMPORT = """
import functools, sys, torch
from observing import epochs, save, seed_all

@functools.cache
def decoder():
    from torchcodec.decoders import VideoDecoder
    return VideoDecoder(sys.argv[1])

def read(index):
    return decoder()[index]

if __name__ == "__main__":
    seed_all()
    options = dict(num_workers=1, multiprocessing_context="spawn", persistent_workers=True, collate_fn=read)
    save(epochs(torch.utils.data.DataLoader(range(20), None, True, **options)))
"""


@pytest.mark.slow
def test_a_decoder_is_served_if_its_library_is_first_imported_in_a_spawned_workers_batch(clip, tmp_path):
    assert_same_script(tmp_path, LATE_IMPORT, clip, features=["video_decoder"], flags=["--check"])


def test_torchcodecs_samplers_are_served(clip):
    def calls():
        decoder = VideoDecoder(clip)
        by_time = samplers.clips_at_random_timestamps(decoder, num_frames_per_clip=4, seconds_between_frames=0.1)
        return plainly([vars(by_time), vars(samplers.clips_at_random_indices(decoder, num_frames_per_clip=4))])

    assert assert_same_calls(calls, rounds=2)["video_decoder"] == 8
