"""Compile the kernels and probe the installed libraries, unless the results are already cached.

A job runs `python -m speedtune.adapters.make_kit` by itself, and uses the result as soon as it is ready.
"""

import json
import os
import sys
from dataclasses import asdict

from speedtune.engines import kit
from speedtune.errors import one_line
from speedtune.system.locks import Lock
from speedtune.system.paths import replace_whole


def prepare() -> None:
    code, facts = kit.files()
    code.parent.mkdir(parents=True, exist_ok=True)
    with Lock(code.with_suffix(".lock")):
        if kit.available(looks_now=True):
            return
        try:
            kernels = kit.load_kernels(code)
        except (OSError, ValueError):
            from speedtune.engines.compiler import compile_kernels

            replace_whole(code, kit.sealed(compile_kernels()))
            kernels = kit.load_kernels(code)
        import torch

        from speedtune.adapters.probes import find_facts

        torch.set_num_threads(1)
        replace_whole(facts, json.dumps(asdict(find_facts(kernels))).encode())


if __name__ == "__main__":
    os.nice(10)
    try:
        prepare()
    except Exception as error:
        print(one_line(error))
        sys.exit(1)
