"""Cache librosa's reading, resampling and spectral features."""

from speedtune.fastpath.cached_calls import pure

_PURE = {
    "core.audio": ["resample"],
    "core.constantq": ["cqt"],
    "core.pitch": ["pyin", "yin"],
    "core.spectrum": ["stft"],
    "feature.spectral": ["chroma_stft", "melspectrogram", "mfcc"],
}
PATCHES = [
    pure("librosa.core.audio:load", "librosa", reads=True),
    *(pure(f"librosa.{module}:{name}", "librosa") for module, names in _PURE.items() for name in names),
]
