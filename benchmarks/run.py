"""Measures turnlog against a bare WebSocket client on loopback, and prints Markdown. See docs/performance.md."""

import argparse
import os
import platform
import re
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from rig import HERE, Rig, SampleFailed
from sections import TABLES as COST_TABLES
from silence import SILENCE_TABLES
from table import print_table

TABLES = [*SILENCE_TABLES, *COST_TABLES]


def parse_arguments() -> argparse.Namespace:
    names = [section.__name__ for _, _, sections in TABLES for section in sections]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that everything runs")
    parser.add_argument("--rounds", type=int, metavar="N", help="rounds of each comparison with the floor")
    parser.add_argument(
        "--environments", type=Path, default=HERE.parent, metavar="FOLDER", help="where the peers' .venv-bench-* go"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in names]:
        parser.error(f"there is no section {unknown[0]!r}; there are {', '.join(names)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, to pin processes to cores and to read their memory")
    arguments.sections = arguments.sections or names
    return arguments


def describe_machine() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(f"{name} {version(name)}" for name in ("websockets", "msgspec", "anyio"))
    return (
        f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"load {os.getloadavg()[0]:.1f} at the start. Linux, Python {platform.python_version()}, {packages}."
    )


def stolen_seconds() -> float:
    """For how long a hypervisor has run something else in place of a core, on average."""
    ticks = int(Path("/proc/stat").read_text().split()[8])
    return ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def main() -> None:
    arguments, began, stolen = parse_arguments(), time.monotonic(), stolen_seconds()
    print(describe_machine())
    if arguments.quick:
        print("\nA quick run: its sizes are too small for the figures or the verdicts to mean anything.")
    with tempfile.TemporaryDirectory(prefix="turnlog-bench-") as folder:
        rig = Rig(Path(folder), arguments.environments.resolve(), quick=arguments.quick, rounds=arguments.rounds)
        for title, headings, sections in TABLES:
            if chosen := [section for section in sections if section.__name__ in arguments.sections]:
                print(f"\n### {title}\n")
                try:
                    print_table(headings, (row for section in chosen for row in section(rig)))
                except SampleFailed as failure:
                    sys.exit(f"The benchmark failed: {failure}.")
    took, stolen = time.monotonic() - began, stolen_seconds() - stolen
    print(f"\nThe run took {took:.0f} s, and for {stolen / took:.0%} of that the host withheld the cores.")


if __name__ == "__main__":
    main()
