"""Describe how two workloads differ, in the user's terms."""

import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from speedtune.identity.named_settings import HIDDEN
from speedtune.identity.workload import Workload

Settings = Mapping[str, Mapping[str, str]]
"""`Settings` holds the named settings of 'data', 'transform' and 'model'."""

_DIGEST = re.compile(r"(\(\))? [0-9a-f]{10}$")
_ARGUMENT = re.compile(r"(\w+)=(\([^()]*\)|\[[^]]*\]|\w+\(.*\)(?=\))|[^,()]+)")
_WORDS = {"ToFloat scale": "Normalize's std", "ToFloat bias": "Normalize's mean", "ToFloat": "ToTensor"}
_MOST = 4


def explained(stored: Workload, wanted: Mapping[str, Any], there: Settings, here: Settings) -> list[str]:
    """Return a line for each difference between a stored and a wanted workload. Unknown settings are left out."""
    lines: list[str] = []
    for field, value in wanted.items():
        if (own := getattr(stored, field)) == value:
            continue
        named = list(_of_settings(there.get(field, {}), here.get(field, {})))[:_MOST]
        if field == "transform":
            lines += [f"transform: {line}" for line in dict.fromkeys(_of_steps(own, value, named))]
        elif field == "model" and own and value and _name(own) == _name(value):
            lines += [f"model: {line}" for line in named or [f"{_name(own)} has other code or shapes"]]
        elif field == "model":
            lines.append(f"model: {_name(own or 'none')} there, {_name(value or 'none')} here")
        elif isinstance(own, dict):
            lines += _of_parts(field, own, value, named)
        else:
            lines.append(f"{field}: {own} there, {value} here")
    return lines


def _of_parts(field: str, there: dict[str, Any], here: dict[str, Any], named: list[str]) -> Iterator[str]:
    differing = [part for part in sorted(there.keys() | here.keys()) if there.get(part) != here.get(part)]
    if {"count", "kind"} & set(differing):  # The other differences follow from these.
        named = [line for line in named if line != f"count {there.get('count')} there, {here.get('count')} here"]
        differing = [part for part in differing if part not in ("bytes", "largest") and (part != "code" or named)]
    for part in differing:
        if part == "code":
            yield from (f"data: {line}" for line in named or ["the Dataset's code, or the size of what it holds"])
        else:
            one, other = (_short(each.get(part)) for each in (there, here))
            yield f"{field} {part.replace('_', ' ')}: {one} there, {other} here"


def _short(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value[:6])) + f" and {len(value) - 6} more" * (len(value) > 6)
    return "not given" if value is None else str(value)


def _of_settings(there: Mapping[str, str], here: Mapping[str, str]) -> Iterator[str]:
    for name in there:
        if name in here and there[name] != here[name]:
            is_text = there[name].startswith(HIDDEN) or here[name].startswith(HIDDEN)
            yield f"{name} differs" if is_text else f"{name} {there[name]} there, {here[name]} here"


def _name(line: str) -> str:
    return _DIGEST.sub("", line) if _DIGEST.search(line) else line.partition("(")[0]


def names_of(steps: list[str]) -> list[str]:
    return list(map(_name, steps))


def _of_steps(there: list[str], here: list[str], named: list[str]) -> Iterator[str]:
    names = names_of(there), names_of(here)
    for change, start, stop, own_start, own_stop in SequenceMatcher(None, *names, autojunk=False).get_opcodes():
        if change != "equal":
            parts = names[0][start:stop], names[1][own_start:own_stop]
            one, other = (" and ".join(_WORDS.get(name, name) for name in part) for part in parts)
            yield f"{one} there, {other} here" if one and other else f"{one or other} only {'there' if one else 'here'}"
            continue
        for step, own in zip(there[start:stop], here[own_start:own_stop], strict=True):
            if step != own and _DIGEST.search(step):
                yield from named or [f"{_name(step)} has other code or settings"]
            elif step != own:
                yield from _of_arguments(_name(step), *(dict(_ARGUMENT.findall(each)) for each in (step, own)))


def _of_arguments(step: str, there: dict[str, str], here: dict[str, str]) -> Iterator[str]:
    def plain(value: str) -> str:
        return same[1] if (same := re.fullmatch(r"\(([^,]+)(,|(, \1)+)\)", value)) else value.strip("'")

    for name in [name for name in there if there[name] != here.get(name)]:
        word = _WORDS.get(f"{step} {name}")
        yield (
            f"{word} differs" if word else f"{step} {name} {plain(there[name])} there, {plain(here.get(name, ''))} here"
        )
