"""Compare CPU speed with other libraries and with the hardware limits."""

from bench.common import parse_args, publish_results
from bench.speed import cpu, cpu_pairs


def main():
    args = parse_args(__doc__, required_datasets=["Skin_NonSkin.txt", "adbench"])
    sections = cpu.SECTIONS | {"cpu-pairs": cpu_pairs.benchmark_pairs}
    for name, run_section in sections.items():
        if args.only in name:
            publish_results(args, name, run_section(args))


if __name__ == "__main__":
    main()
