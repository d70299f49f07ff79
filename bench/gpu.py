"""Run the GPU tests, compute-sanitizer and the GPU benchmarks, in under 10 minutes.

It runs from a checkout and installs nothing. Each stage is a separate process that writes to the
--out directory incrementally, so a crash or a lost machine loses only the running step.

The directory receives gpu.md and gpu.json, which are rewritten after every result, and a log of
each stage. gpu-benchmark.log holds the measured COSTS line for utils/devices.py. --only selects
checks or benchmarks, such as tests, table or gaussian-768. With --data, VorNSA scores skin pixels
instead of generated ones.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

CHECK_TIMEOUT_SECONDS, TOTAL_TIMEOUT_SECONDS = 220, 560
KERNEL_TESTS = [
    "tests/kernels/test_kernels.py",
    "tests/kernels/test_table_kernels.py",
    "tests/algorithms/test_mixture_stack.py",
]
KERNEL_NAME_PATTERN = (
    "score_|scale_rows|_neighbors|explain_mixture|incomplete_rows|impute_|encode_|guidance"
)


def provide_array_api_compat(directory):
    """If array-api-compat is absent, as on most GPU images, use scikit-learn's vendored copy."""
    if find_spec("array_api_compat") is None:
        source = Path(find_spec("sklearn").origin).parent / "externals/array_api_compat"
        shutil.copytree(source, Path(directory, "array_api_compat"))
        sys.path.append(directory)
        paths = [os.environ.get("PYTHONPATH"), directory]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def run_stage(command, log_path, deadline):
    """Run `command` in the checkout, append its output to `log_path`, and return its status."""
    with log_path.open("a") as file:
        process = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[1],
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def build_check_commands(quick):
    """Return the command of each check, by name. They are not timed, so can run concurrently."""
    pytest = [sys.executable, "-u", "-m", "pytest", "-v", "-m", "gpu"]
    pytest += ["-p", "no:cacheprovider", "-p", "no:benchmark"]  # the second warns under -n
    pytest += ["-k", "tight_distant_clusters"] * quick
    commands = {"tests": pytest + ["-n", "6"] * bool(find_spec("xdist") and not quick)}
    if sanitizer := shutil.which("compute-sanitizer"):
        flags = ["--error-exitcode", "1", "--report-api-errors", "no"]
        flags += ["--kernel-name", f"regex={KERNEL_NAME_PATTERN}"]
        for tool in ("memcheck", "racecheck"):
            commands[tool] = [sanitizer, "--tool", tool, *flags, *pytest, *KERNEL_TESTS]
        commands["memcheck"].append("--no-gpu-pool")
    return commands


def main(start_time):
    from bench.common import parse_args, publish_results
    from bench.gpu_jobs import Results
    from gpu_anomaly.utils.devices import diagnose_gpu

    args = parse_args(__doc__)
    if problem := diagnose_gpu():
        return f"This needs a GPU, but {problem}."
    output_directory = args.out.resolve()
    commands = {
        name: command
        for name, command in build_check_commands(args.quick).items()
        if args.only in name
    }
    log_paths = {name: output_directory / f"gpu-{name}.log" for name in [*commands, "benchmark"]}
    for log_path in log_paths.values():
        log_path.write_text("")
    print(f"Saving to {output_directory}", flush=True)
    results = Results()
    results.save(output_directory)

    def run_check(name):
        return run_stage(commands[name], log_paths[name], start_time + CHECK_TIMEOUT_SECONDS)

    with ThreadPoolExecutor() as pool:
        for name, status in zip(commands, pool.map(run_check, commands), strict=True):
            results.checks[name] = status
            results.save(output_directory)

    benchmark_command = [sys.executable, "-u", "-m", "bench.gpu_jobs", f"--only={args.only}"]
    benchmark_command += [f"--out={output_directory}"] + ["--quick"] * args.quick
    if args.data:
        benchmark_command.append(f"--data={args.data.resolve()}")
    while True:  # a CUDA error can be sticky, so a new process runs the remaining benchmarks
        started_count = len(results.benchmarks)
        status = run_stage(
            benchmark_command, log_paths["benchmark"], start_time + TOTAL_TIMEOUT_SECONDS
        )
        results = Results.load(output_directory)
        if status != "failed" or len(results.benchmarks) == started_count:
            break
    all_finished = all(results.benchmarks.values())
    results.checks["benchmark"] = "failed" if status == "passed" and not all_finished else status
    results.save(output_directory)
    print(log_paths["benchmark"].read_text())
    publish_results(args, "gpu", results.to_markdown())
    return int(set(results.checks.values()) != {"passed"})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as package_directory:
        provide_array_api_compat(package_directory)
        sys.exit(main(time.monotonic()))
