"""Kernels for greyscale, the four `ImageEnhance` blends and the hue shift, in Pillow's exact arithmetic."""

from typing import Any

from speedtune.engines.arithmetic import counting, doubles, floats, floor, ints, least, low_bytes, most, where
from speedtune.engines.memory import Image, copy, inlined, kernel, put, total, u8x16, u8x32
from speedtune.engines.simd import shuffler_of_three, to_bytes

_red, _green, _blue = (shuffler_of_three(range(channel, 48, 3)) for channel in range(3))
_first, _second, _third = (
    shuffler_of_three(16 * (lane % 3) + lane // 3 for lane in range(start, start + 16)) for start in (0, 16, 32)
)


@inlined
def split(address: int) -> tuple[Any, Any, Any]:
    """Read 16 RGB pixels, and return a vector of bytes for each channel."""
    one, two, three = u8x16(address), u8x16(address + 16), u8x16(address + 32)
    return _red(one, two, three), _green(one, two, three), _blue(one, two, three)


@inlined
def _merge(address: int, red: Any, green: Any, blue: Any) -> None:
    put(address, _first(red, green, blue))
    put(address + 16, _second(red, green, blue))
    put(address + 32, _third(red, green, blue))


@inlined
def _luma(red: Any, green: Any, blue: Any) -> Any:
    return (ints(red) * 19595 + ints(green) * 38470 + ints(blue) * 7471 + 0x8000) >> 16


@inlined
def _blend(base: Any, levels: Any, factor: float) -> Any:
    return to_bytes(base + (floats(levels) - base) * factor)


@kernel
def convert(source: Image, result: Image) -> None:
    """Turn RGB into L, or L into RGB."""
    for y in range(source[2]):
        row, out = source[0] + y * source[4], result[0] + y * result[4]
        for x in range(0, source[1], 16):
            if source[3] == 3:
                red, green, blue = split(row + 3 * x)
                put(out + x, low_bytes(_luma(red, green, blue)))
            else:
                grey = u8x16(row + x)
                _merge(out + 3 * x, grey, grey, grey)


@inlined
def _chosen(channels: tuple[Any, Any, Any], which: int) -> Any:
    return channels[0] if which == 0 else channels[1] if which == 1 else channels[2]


@kernel
def permute(source: Image, result: Image, red: int, green: int, blue: int) -> None:
    for y in range(source[2]):
        for x in range(0, 3 * source[1], 48):
            all_three, out = split(source[0] + y * source[4] + x), result[0] + y * result[4] + x
            _merge(out, _chosen(all_three, red), _chosen(all_three, green), _chosen(all_three, blue))


@kernel
def mean_luma(source: Image) -> int:
    """Return the grey level that `ImageEnhance.Contrast` blends with."""
    address, width, height, channels, stride = source
    summed = 0
    for y in range(height):
        row, sums = address + y * stride, counting() * 0
        for x in range(0, width, 16):
            if channels == 3:
                red, green, blue = split(row + 3 * x)
                grey = _luma(red, green, blue)
            else:
                grey = ints(u8x16(row + x))
            sums = sums + where(counting() < width - x, grey, 0)
        summed += total(sums)
    return int(summed / (width * height) + 0.5)


@kernel
def blend_with_level(source: Image, result: Image, level: int, factor: float) -> None:
    """Blend with a constant grey level: 0 adjusts the brightness, and the mean luma adjusts the contrast."""
    for y in range(source[2]):
        for x in range(0, source[1] * source[3], 32):
            put(result[0] + y * result[4] + x, _blend(level, u8x32(source[0] + y * source[4] + x), factor))


@kernel
def saturate(source: Image, result: Image, factor: float) -> None:
    for y in range(source[2]):
        for x in range(0, 3 * source[1], 48):
            red, green, blue = split(source[0] + y * source[4] + x)
            grey, out = floats(_luma(red, green, blue)), result[0] + y * result[4] + x
            _merge(out, _blend(grey, red, factor), _blend(grey, green, factor), _blend(grey, blue, factor))


@inlined
def _three(address: int, step: int) -> Any:
    return ints(u8x16(address - step)) + ints(u8x16(address)) + ints(u8x16(address + step))


@kernel
def sharpen(source: Image, result: Image, factor: float) -> None:
    """Blend with Pillow's SMOOTH filter, which leaves the border unchanged.

    A multiple of 1/13 is never close to a half, so the order of Pillow's float sums cannot change how they round.
    """
    address, width, height, channels, stride = source
    last = (width - 1) * channels
    for y in range(height):
        row, out = address + y * stride, result[0] + y * result[4]
        if y == 0 or y == height - 1:
            copy(out, row, width * channels)
            continue
        for x in range(channels, last, 16):
            centre = u8x16(row + x)
            around = _three(row + x - stride, channels) + _three(row + x, channels) + _three(row + x + stride, channels)
            put(out + x, _blend(floor(floats(around + ints(centre) * 4) * (1 / 13) + 0.5), centre, factor))
        copy(out, row, channels)
        copy(out + last, row + last, channels)


@inlined
def _hue_byte(red: Any, green: Any, blue: Any, value: Any, chroma: Any) -> Any:
    is_red, is_green, span = red >= value, green >= value, most(chroma, 1)
    ahead = (value - where(is_red, blue, where(is_green, red, green))) / span
    behind = (value - where(is_red, green, where(is_green, blue, red))) / span
    sector = where(is_red, 0, where(is_green, span * 0 + 2, 4))
    turn = doubles(floats(doubles(sector) + doubles(ahead) - doubles(behind))) / 6 + 1
    return ints(doubles(floats(turn - floor(turn))) * 255)


@inlined
def _dimmed(value: Any, share: Any) -> Any:
    """Return `value * (1 - share / 255 ** 2)`, rounded. The divisor is odd, so there is never a tie."""
    scaled = value * (65025 - share) + 32512
    estimate = ints(floats(scaled) * (1 / 65025) + 0.01)
    return where(scaled < estimate * 65025, estimate - 1, estimate)


@kernel
def shift_hue(source: Image, result: Image, shift: int) -> None:
    """Convert to Pillow's HSV, add to the hue byte, and convert back."""
    for y in range(source[2]):
        for x in range(0, 3 * source[1], 48):
            channels = split(source[0] + y * source[4] + x)
            red, green, blue = floats(channels[0]), floats(channels[1]), floats(channels[2])
            top = most(most(red, green), blue)
            chroma = top - least(least(red, green), blue)
            sixths = ((_hue_byte(red, green, blue, top, chroma) + shift) & 255) * 6
            value, saturation = ints(top), ints(doubles(chroma / most(top, 1)) * 255)
            reds = _dimmed(value, saturation * _ramp(sixths + 5 * 255))
            greens = _dimmed(value, saturation * _ramp(sixths + 3 * 255))
            blues = _dimmed(value, saturation * _ramp(sixths + 255))
            _merge(result[0] + y * result[4] + x, low_bytes(reds), low_bytes(greens), low_bytes(blues))


@inlined
def _ramp(position: Any) -> Any:
    """Return how much of the saturation dims a channel, from 0 to 255, at a position on the hue circle."""
    position = where(position < 6 * 255, position, position - 6 * 255)
    share = where(position < 2 * 255, position, 4 * 255 - position)
    return where(share < 0, 0, where(share < 255, share, 255))
