"""The functions, methods and attributes that a region may use.

Given values that `Description` accepts, each returns more such values, draws nothing and changes nothing but its
arguments. A region that does change an argument from outside is found out when it runs, and is not cached.
"""

import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from speedtune.fastpath.patches import is_stand_in
from speedtune.fastpath.values import package_of

_SHARED = """abs amax amin argmax argmin argsort clip concatenate cos cumsum diff exp flip floor log log10 log1p log2
matmul maximum mean median minimum moveaxis nan_to_num nonzero quantile reshape roll rot90 round sign sin sort sqrt
square squeeze stack std sum tanh tile transpose unique var where all any max min arange linspace zeros ones full
zeros_like ones_like full_like eye einsum isnan isfinite logical_and logical_or logical_not ceil angle hstack vstack"""
_CHEAP = {
    "builtins": "abs bool divmod float int len list max min round slice sorted str sum tuple",
    "math": "ceil cos exp floor log log10 log2 radians sin sqrt",
    "os.path": "basename dirname join splitext",
    "posixpath": "basename dirname join splitext",
    "pathlib": "Path",
}
_COSTLY = {
    "numpy": f"""{_SHARED} append argwhere around array asanyarray asarray ascontiguousarray bincount convolve copy
        count_nonzero digitize divide dot dstack expand_dims fliplr flipud float16 float32 float64 frombuffer gradient
        hamming hanning histogram int16 int32 int64 interp isin multiply nanmax nanmean nanmin nanstd pad percentile
        power repeat rint swapaxes take uint8 uint16 fromfile load loadtxt""",
    "numpy.fft": "fft fft2 fftshift ifft ifft2 ifftshift irfft rfft",
    "numpy.linalg": "eigh inv norm pinv svd",
    "torch": f"""{_SHARED} as_tensor cat cdist clamp from_numpy hamming_window hann_window mm norm permute pow stft
        tensor unsqueeze view_as_real FloatTensor LongTensor""",
    "torch.fft": "fft fft2 fftshift ifft ifft2 irfft rfft",
    "torch.nn.functional": "affine_grid avg_pool2d conv1d conv2d grid_sample interpolate normalize one_hot pad",
    "scipy.fft": "dct fft irfft rfft",
    "scipy.io.wavfile": "read",
    "scipy.ndimage": """binary_closing binary_dilation binary_erosion binary_fill_holes binary_opening
        distance_transform_edt gaussian_filter label median_filter rotate sobel uniform_filter zoom""",
    "scipy.signal": """butter decimate detrend fftconvolve filtfilt iirnotch lfilter medfilt resample resample_poly
        savgol_filter sosfilt sosfiltfilt spectrogram stft welch""",
    "cv2": """Canny GaussianBlur LUT bilateralFilter blur copyMakeBorder cvtColor dilate distanceTransform equalizeHist
        erode flip imdecode imread medianBlur merge morphologyEx resize split threshold""",
    "librosa": "amplitude_to_db load power_to_db resample stft",
    "librosa.effects": "trim",
    "librosa.feature": "delta melspectrogram mfcc",
    "librosa.util": "fix_length normalize",
    "soundfile": "read",
    "nibabel": "as_closest_canonical load",
    "pydicom": "dcmread",
    "SimpleITK": "GetArrayFromImage ReadImage",
    "torchaudio": "load",
    "torchaudio.functional": "resample",
}
CHEAP, COSTLY = (
    frozenset(f"{module}.{name}" for module, names in listed.items() for name in names.split())
    for listed in (_CHEAP, _COSTLY)
)
"""A region starts at a costly function or method, and may go on through cheap ones."""
MODULES = (*_CHEAP, *_COSTLY)
READERS = {"cv2.imread", "librosa.load", "scipy.io.wavfile.read", "soundfile.read", "torchaudio.load"}
READERS |= {"numpy.fromfile", "numpy.load", "numpy.loadtxt", "nibabel.load", "pydicom.dcmread", "SimpleITK.ReadImage"}
"""These read the file that their first argument names."""

_CHEAP_METHODS = "decode endswith join lower replace rsplit rstrip split startswith strip with_suffix"
_COSTLY_METHODS = """abs add add_ all any argmax argmin astype bool byte clamp clamp_ clamp_min clip clone contiguous
    copy cumsum div div_ dot double exp expand fillna flatten flip float get_fdata half int item log log10 log1p log2
    long matmul max mean median min mul mul_ nonzero norm numpy permute pow ravel repeat reshape round size sqrt square
    squeeze std sub sub_ sum swapaxes t to to_numpy tolist transpose type unfold unsqueeze var view"""
_ATTRIBUTES = """T at dtype iat iloc imag loc name ndim parent real shape size stem suffix values affine dataobj
    pixel_array RescaleIntercept RescaleSlope"""
CHEAP_METHODS, COSTLY_METHODS, ATTRIBUTES = (
    frozenset(names.split()) for names in (_CHEAP_METHODS, _COSTLY_METHODS, _ATTRIBUTES)
)
NAMES = COSTLY_METHODS | {name.rpartition(".")[2] for name in COSTLY}
"""A function that mentions none of these has no region."""


def is_the_librarys(function: Any, dotted: str) -> bool:
    """Return whether `function` is the one that the library defines under this name, rather than a replacement."""
    kind, (library, *_, name) = type(function), dotted.split(".")
    if kind is FunctionType:
        home, own = package_of(function), function.__name__
        is_inside = home in (library, "decorator") or home in sys.stdlib_module_names
        return is_inside and own == name
    if isinstance(function, type):
        return function.__name__ == name and function.__module__.partition(".")[0] == library
    is_compiled = kind in (BuiltinFunctionType, np.ufunc, type(np.concatenate)) or is_stand_in(function)
    return is_compiled and name in (function.__name__.removeprefix("fft_"), function.__name__.removesuffix("olute"))
