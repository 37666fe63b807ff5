"""Cache torchaudio's reading, resampling and spectrograms."""

from typing import Any

from speedtune.fastpath.cached_calls import pure

_TRANSFORMS = ("Resample", "Spectrogram", "MelSpectrogram", "MFCC", "LFCC")


def _is_silent(uri: Any, offset: Any, frames: Any, normalize: Any, first: Any, *ignored: Any) -> bool:
    """The library warns of settings that it ignores, and a hit would not."""
    return normalize is True and ignored == (None, 4096, None)


PATCHES = [
    pure("torchaudio:load", "torchaudio", reads=True, when=_is_silent),
    pure("torchaudio.functional:resample", "torchaudio"),
    *(pure(f"torchaudio.compliance.kaldi:{name}", "torchaudio") for name in ("fbank", "mfcc", "spectrogram")),
    *(pure(f"torchaudio.transforms:{name}.forward", "torchaudio") for name in _TRANSFORMS),
]
