"""torchcodec, torchaudio and librosa through the call cache, against the libraries themselves."""

import warnings
from pathlib import Path

import librosa
import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from observing import attempt, epochs, plainly
from oracle import assert_same, assert_same_calls, scene, settled
from torch.utils.data import DataLoader
from torchcodec import decoders

pytestmark = pytest.mark.usefixtures("kernels", "every_result_is_worth_storing")
RATE = 8000


def write(path, seed):
    soundfile.write(path, np.random.default_rng(seed).uniform(-0.5, 0.5, (RATE, 2)), RATE)
    return str(settled(path))


def played(samples):
    return plainly(vars(samples))


CALLS = {
    "decode_audio": lambda path: [
        decoders.AudioDecoder(source, sample_rate=rate).get_all_samples().data
        for source in (path, Path(path).read_bytes())
        for rate in (None, 4000)
    ],
    "torchaudio": lambda path: [*torchaudio.load(path), *torchaudio.load(path, 10, 500, channels_first=False)],
    "librosa": lambda path: [*librosa.load(path, sr=4000), *librosa.load(path, sr=None, mono=False, offset=0.5)],
}


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
@pytest.mark.parametrize("name", CALLS)
def test_a_reader_gives_the_librarys_result_after_edits_to_it_and_to_the_file(name, suffix, tmp_path):
    def calls():
        seen = []
        for seed in (0, 0, 1, 0):
            seen.append(plainly(results := CALLS[name](write(tmp_path / f"clip.{suffix}", seed))))
            results[0][...] = 0
        return seen

    assert_same_calls(calls, name, "hits")


@pytest.mark.parametrize("name", CALLS)
def test_a_missing_or_damaged_file_gives_the_librarys_error(name, tmp_path):
    whole = Path(write(tmp_path / "whole.wav", 0)).read_bytes()
    for stem, content in {"empty": b"", "nonsense": b"nonsense", "cut": whole[:999]}.items():
        (tmp_path / f"{stem}.wav").write_bytes(content)
    paths = [str(tmp_path / f"{stem}.wav") for stem in ("whole", "empty", "nonsense", "cut", "missing")]

    def calls():
        with warnings.catch_warnings(action="ignore"):
            return [attempt(CALLS[name], path) for path in paths]

    assert_same_calls(calls, name)


@pytest.mark.parametrize("suffix", ["wav", "mp3"])
def test_an_audio_decoder_is_where_it_would_be_after_calls_that_the_cache_answered(suffix, tmp_path):
    path, kept = write(tmp_path / f"clip.{suffix}", 0), []

    def calls():
        kept.append(decoder := decoders.AudioDecoder(path, sample_rate=5000))
        return [played(decoder.get_samples_played_in_range(*span)) for span in ((0.1, 0.3), (0.3, 0.5), (0, 0.2))]

    assert_same_calls(calls, "decode_audio", "hits")
    assert len({repr(played(decoder.get_samples_played_in_range(0.2))) for decoder in kept}) == 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_torchcodecs_image_decoders(kind, tmp_path):
    scene(np.random.default_rng(0), 90, 70).save(path := tmp_path / "photo", kind)
    sources = [settled(path), str(path), path.read_bytes(), torch.from_numpy(np.fromfile(path, np.uint8)), b"no"]

    def calls():
        return [attempt(decoders.decode_image, each, mode=mode) for each in sources for mode in ("RGB", "GRAY")]

    assert_same_calls(calls, "decode_image", "hits")


def test_a_transform_follows_changes_to_its_settings_its_buffers_and_its_hooks():
    wave = torch.rand(2, RATE, generator=torch.Generator().manual_seed(0))

    def calls():
        mel, hooked = torchaudio.transforms.MelSpectrogram(RATE, n_mels=20), []
        seen = [mel(wave), torchaudio.transforms.Resample(RATE, 3000)(wave), torchaudio.transforms.MFCC(RATE, 9)(wave)]
        mel.spectrogram.power = 1.0
        seen.append(mel(wave))
        mel.mel_scale.fb.mul_(2)
        seen.append(mel(wave))
        mel.spectrogram.register_forward_hook(lambda *_: hooked.append(1))
        return plainly([*seen, mel(wave), mel(wave.clone().requires_grad_()).requires_grad]), hooked

    assert_same_calls(calls, "torchaudio", "hits")


def test_dither_is_drawn_anew_each_time():
    wave, fbank = torch.rand(1, RATE, generator=torch.Generator().manual_seed(0)), torchaudio.compliance.kaldi.fbank
    assert_same_calls(lambda: plainly([fbank(wave, dither=dither) for dither in (0, 1, 1, 1)]), "torchaudio")


def test_librosas_features_follow_their_arguments_and_call_the_users_window():
    wave = np.random.default_rng(0).random(RATE, np.float32)

    def calls():
        asked, out = [], np.zeros((129, 126), np.complex64, order="F")
        seen = [librosa.feature.melspectrogram(y=wave, sr=RATE, n_mels=count) for count in (20, 30)]
        seen += [librosa.feature.mfcc(y=wave, sr=RATE), librosa.resample(wave, orig_sr=RATE, target_sr=3000)]
        seen += [librosa.stft(wave, window=lambda size: asked.append(size) or np.ones(size))]
        return plainly(seen), asked, np.shares_memory(librosa.stft(wave, n_fft=256, out=out), out), plainly(out)

    assert_same_calls(calls, "librosa", "hits")


@pytest.mark.slow
def test_workers_share_features(tmp_path):
    paths, mel = [write(tmp_path / f"{seed}.flac", seed) for seed in range(8)], torchaudio.transforms.MFCC(RATE, 9)

    def features(path):
        return torchaudio.transforms.TimeMasking(9)(mel(torchaudio.load(path)[0]))

    assert_same(lambda: epochs(DataLoader(paths, None, True, num_workers=2, collate_fn=features), 4), "hits")
