"""Registers, spills and serial memory waits of each CUDA kernel, compiled for an H100.

It requires the nvrtc extra, but no GPU. A serial wait is a point where a warp stalls on a global
load that it issued after its previous stall. The count is static, so a loop contributes the waits
of one iteration.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from bench.common import format_markdown_table
from gpu_anomaly.kernels.cuda import launch

KERNELS = {
    "gaussian.cu": [
        "score_gaussian<{T}, 3, true, {Out}>",
        "score_gaussian<{T}, 18, true, {Out}>",
        "score_gaussian<{T}, 32, true, {Out}>",
        "score_gaussian<{T}, 800, false, {Out}>",
        "scale_rows<{T}>",
    ],
    "spheres.cu": [
        "score_sphere_grid<{T}, 3, 3, {Out}>",
        "score_sphere_grid<{T}, 2, 0, {Out}>",
        "score_sphere_scan<{T}, 9, 8, 8, {Out}>",
        "score_sphere_scan<{T}, 100, 100, 16, {Out}>",
    ],
    "neighbors.cu": [
        "scan_neighbors<{T}, 32, 3>",
        "merge_neighbors<{T}, 3>",
        "refine_neighbors<{T}, 128>",
        "refine_neighbors<{T}, 2048>",
    ],
    "mixture.cu": [
        "score_mixture<{T}, 0, 4, 1, true>",
        "score_mixture<{T}, 12, 12, 1, true>",
        "score_mixture<{T}, 12, 4, 4, false>",
        "score_mixture<{T}, 64, 16, 2, false>",
        "explain_mixture<{T}, 0, 4, 2>",
        "explain_mixture<{T}, 12, 4, 12>",
    ],
    "imputation.cu": [
        "list_incomplete_rows<{T}, 12>",
        "impute_rows<{T}, {T}, 12, 4, 0, 2, false>",
        "impute_rows<{T}, double, 64, 16, 1, 16, true>",
        "impute_rows_by_block<{T}, 64, 16>",
    ],
    "encoding.cu": ["encode_numbers<{T}>"],
    "guided.cu": ["apply_guidance<{T}, {T}, 12>"],
    "keys.cu": ["score_keys<{T}>"],
}
"""For each source file, the template instances that are compiled."""


def find_kernels():
    """Return the names of the kernels that each source file declares."""
    paths = sorted(Path(launch.__file__).parent.glob("*.cu"))
    declaration = re.compile(r"__global__ void (?:__launch_bounds__\(.*\)\s+)?(\w+)")
    return {path.name: declaration.findall(path.read_text()) for path in paths}


class KernelResourceUsage(NamedTuple):
    registers: int
    spilled_bytes: int
    waits: int | None


def compile_cubin(architecture, source, names):
    """Compile `source` with NVRTC. Return the log, the cubin and each kernel's mangled name."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    for name in names:
        nvrtc.addNameExpression(program, name)
    try:
        options = [f"-arch={architecture}", *launch.OPTIONS, "-ftz=true", "--ptxas-options=-v"]
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        raise SyntaxError(nvrtc.getProgramLog(program)) from None
    symbols = {name: nvrtc.getLoweredName(program, name) for name in names}
    cubin = nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte, as it would for text
    return nvrtc.getProgramLog(program), cubin, symbols


def disassemble(cubin):
    from cuda.pathfinder import find_nvidia_binary_utility

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm"), "-c", "-hex", file.name]
        return subprocess.check_output(command, text=True)


def count_serial_waits(code):
    """Count the serial waits in the disassembly `code`.

    Bits 110 to 112 of an instruction are the index of the scoreboard that its result releases.
    Bits 116 to 121 are a mask of the scoreboards that it waits for.
    """
    waits, in_flight = 0, 0
    for text, high_word in re.findall(r"\*/ +([^;\n]+);.*\n\s+/\* (0x\w+)", code):
        control = int(high_word, 16) >> 46
        if control >> 6 & in_flight:
            waits, in_flight = waits + 1, 0
        if re.search(r"\bLDG\b", text) and control & 7 < 6:
            in_flight |= 1 << (control & 7)
    return waits


def measure_usage(source, names, architecture="sm_90", count_waits=True):
    """Compile `source`, and return the `KernelResourceUsage` of each instance in `names`.

    `count_waits=False` skips the disassembly, which takes almost as long as the compilation.
    """
    log, cubin, symbols = compile_cubin(architecture, source, names)
    if "warning" in log:
        raise SyntaxError(log)
    sections = re.split(r"\.section\s+\.text\.", disassemble(cubin)) if count_waits else []
    usages = {}
    for name, symbol in symbols.items():
        properties = log.split(f"Function properties for {symbol}")[1]
        waits = None
        if count_waits:
            (code,) = (section for section in sections if section.startswith(symbol))
            waits = count_serial_waits(code)
        usages[name] = KernelResourceUsage(
            int(re.search(r"Used (\d+) registers", properties)[1]),
            int(re.search(r"(\d+) bytes spill stores", properties)[1]),
            waits,
        )
    return usages


if __name__ == "__main__":
    rows = []
    for file_name, templates in KERNELS.items():
        names = [name.format(T=T, Out=T) for T in ("float", "double") for name in templates]
        measured = measure_usage(launch.read_source(file_name), names)
        rows += [[f"`{name}`", *usage] for name, usage in measured.items()]
    print(format_markdown_table(["kernel", "registers", "spilled bytes", "serial waits"], rows))
