"""Compile the kernels to machine code that a job can load without Numba."""

import llvmlite.binding as llvm
import numba

from speedtune.engines import exports
from speedtune.engines.kernels import target_machine

_SIGNATURES = {
    "render": "void(intp, intp, intp)",
    "words": "void(intp, intp, intp)",
    "word": "int64(intp)",
    "uniform": "float64(intp, float64, float64, int64)",
}


def compile_kernels() -> bytes:
    """Return an object file for this processor, which exports each entry point as `speedtune_<name>`."""
    modules = []
    for name, signature in _SIGNATURES.items():
        compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(getattr(exports, name))
        modules.append(module := llvm.parse_assembly(compiled.inspect_llvm()))
        for symbol in (*module.functions, *module.global_variables):
            if symbol.name == compiled.native_name:
                symbol.name = f"speedtune_{name}"
            elif not symbol.is_declaration:
                symbol.linkage = "internal"
    for module in modules[1:]:
        modules[0].link_in(module)
    # No kernel raises, so this drops the code that would report an error to Python through Numba's helpers.
    machine = target_machine()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(modules[0], passes)
    used = [symbol.name for symbol in modules[0].functions if symbol.name.startswith(("numba_", "NRT_"))]
    if used:
        raise RuntimeError(f"The kernels need Numba's helpers: {', '.join(used)}.")
    return bytes(machine.emit_object(modules[0]))
