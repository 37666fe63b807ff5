"""The compiled entry points, which run a program on an image, write the result as a tensor, and draw random numbers."""

from speedtune.engines import blur, colour, geometry, levels, opcodes, resample, twister, warps
from speedtune.engines.memory import Image, copy, f64, i32, i32x1, inlined, kernel, put, put_i32, put_u8, u8
from speedtune.engines.simd import join


@kernel
def _run(source: Image, result: Image, code: int, parameters: int, work: int) -> None:
    first = f64(parameters)
    if code == opcodes.CROP:
        geometry.pad(source, result, int(first), int(f64(parameters + 8)), int(f64(parameters + 16)))
    elif code == opcodes.EXTEND:
        geometry.extend(source, result, int(first), int(f64(parameters + 8)), int(f64(parameters + 16)))
    elif code == opcodes.TRANSPOSE:
        geometry.transpose(source, result, int(first))
    elif code == opcodes.RESIZE_ACROSS:
        resample.resize_across(source, result, int(first), work)
    elif code == opcodes.RESIZE_DOWN:
        resample.resize_down(source, result, int(first), work)
    elif code == opcodes.AFFINE:
        warps.affine(source, result, parameters, work)
    elif code == opcodes.CONVERT:
        colour.convert(source, result)
    elif code == opcodes.PERMUTE:
        colour.permute(source, result, int(first), int(f64(parameters + 8)), int(f64(parameters + 16)))
    elif code == opcodes.LOOK_UP:
        levels.look_up(source, result, parameters, work)
    elif code == opcodes.POSTERIZE:
        levels.posterize(source, result, int(first))
    elif code == opcodes.SOLARIZE:
        levels.solarize(source, result, int(first))
    elif code in (opcodes.AUTOCONTRAST, opcodes.EQUALIZE):
        levels.stretch(source, result, code == opcodes.EQUALIZE, work)
    elif code in (opcodes.BRIGHTNESS, opcodes.CONTRAST):
        colour.blend_with_level(source, result, colour.mean_luma(source) if code == opcodes.CONTRAST else 0, first)
    elif code == opcodes.SATURATION:
        colour.saturate(source, result, first)
    elif code == opcodes.SHARPNESS:
        colour.sharpen(source, result, first)
    elif code == opcodes.HUE:
        colour.shift_hue(source, result, int(first))
    elif code == opcodes.BOX_BLUR:
        blur.box_blur(source, result, first, work)
    elif code == opcodes.BLUR:
        blur.blur(source, result, parameters, work)


@kernel
def _write_bytes(image: Image, target: int, is_planar: bool) -> None:
    address, width, height, channels, stride = image
    for y in range(height):
        row, out, plane = address + y * stride, target + y * width, width * height
        if channels == 1 or not is_planar:
            copy(target + y * width * channels, row, width * channels)
            continue
        for x in range(0, width - 15, 16):
            red, green, blue = colour.split(row + 3 * x)
            put(out + x, red)
            put(out + plane + x, green)
            put(out + 2 * plane + x, blue)
        for x in range(width // 16 * 16, width):
            for channel in range(3):
                put_u8(out + channel * plane + x, u8(row + 3 * x + channel))


@inlined
def _look_up_four(source: int, step: int, table: int, target: int) -> None:
    """Write the floats of four levels that lie `step` bytes apart, in one store."""
    first = join(i32x1(table + 4 * u8(source)), i32x1(table + 4 * u8(source + step)))
    put(target, join(first, join(i32x1(table + 4 * u8(source + 2 * step)), i32x1(table + 4 * u8(source + 3 * step)))))


@inlined
def _look_up_mixed(source: int, table: int, channel: int, target: int) -> None:
    """Write the floats of four adjacent levels of interleaved RGB, of which the first belongs to `channel`."""
    one, two, three = table + 1024 * channel, table + 1024 * ((channel + 1) % 3), table + 1024 * ((channel + 2) % 3)
    first = join(i32x1(one + 4 * u8(source)), i32x1(two + 4 * u8(source + 1)))
    put(target, join(first, join(i32x1(three + 4 * u8(source + 2)), i32x1(one + 4 * u8(source + 3)))))


@kernel
def _write_floats(image: Image, target: int, is_planar: bool, table: int) -> None:
    address, width, height, channels, stride = image
    across, plane = (4, 4 * width * height) if is_planar else (4 * channels, 4)
    whole = width // 8 * 8
    for y in range(height):
        for x in range(0, 3 * whole if across == 12 else 0, 12):
            row, out = address + y * stride + x, target + 4 * (3 * y * width + x)
            _look_up_mixed(row, table, 0, out)
            _look_up_mixed(row + 4, table, 1, out + 16)
            _look_up_mixed(row + 8, table, 2, out + 32)
        for channel in range(channels):
            row, out = address + y * stride + channel, target + y * width * across + channel * plane
            values = table + 1024 * channel
            for x in range(0, whole if channels == 3 and is_planar else 0, 8):
                _look_up_four(row + 3 * x, 3, values, out + 4 * x)
                _look_up_four(row + 3 * x + 12, 3, values, out + 4 * x + 16)
            for x in range(0, whole if channels == 1 else 0, 8):
                _look_up_four(row + x, 1, values, out + 4 * x)
                _look_up_four(row + x + 4, 1, values, out + 4 * x + 16)
            for pixel in range(whole, width):
                put_i32(out + pixel * across, i32(values + 4 * u8(row + pixel * channels)))


@kernel
def _render(job: int) -> None:
    """Run one job, which is a header of ten doubles followed by a program.

    The header holds the source's address, width, height and channels; the target's address; whether it is planar; the
    address of 256 floats per channel, or 0 for uint8 output; the address of the scratch memory; the size of each of the
    two buffers at its start; and the length of the program.
    """
    width, channels = int(f64(job + 8)), int(f64(job + 24))
    image = (int(f64(job)), width, int(f64(job + 16)), channels, width * channels)
    scratch, size = int(f64(job + 56)), int(f64(job + 64))
    at, end, turn = job + 80, job + 80 + 8 * int(f64(job + 72)), 0
    while at < end:
        code, parameters = int(f64(at)), at + 8 * opcodes.HEADER
        width, height, channels = int(f64(at + 16)), int(f64(at + 24)), int(f64(at + 32))
        at = parameters + 8 * int(f64(at + 8))
        if code == opcodes.SKIP:
            continue
        if code in (opcodes.CROP, opcodes.EXTEND):
            left, top = int(f64(parameters)), int(f64(parameters + 8))
            if min(left, top) >= 0 and left + width <= image[1] and top + height <= image[2]:
                image = (image[0] + top * image[4] + left * channels, width, height, channels, image[4])
                continue
        result = (scratch + turn * size, width, height, channels, width * channels + opcodes.SLACK)
        _run(image, result, code, parameters, scratch + 2 * size)
        image, turn = result, 1 - turn
    target, is_planar, table = int(f64(job + 32)), f64(job + 40) != 0, int(f64(job + 48))
    if table:
        _write_floats(image, target, is_planar, table)
    else:
        _write_bytes(image, target, is_planar)


def render(jobs: int, count: int, stride: int) -> None:
    for number in range(count):
        _render(jobs + number * stride)


def words(state: int, target: int, count: int) -> None:
    for number in range(count):
        put_i32(target + 4 * number, twister.word(state))


def word(state: int) -> int:
    return twister.word(state)


def uniform(state: int, low: float, high: float, variant: int) -> float:
    return twister.uniform(state, low, high, variant)
