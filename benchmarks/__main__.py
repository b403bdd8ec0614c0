"""Run the benchmarks, and print the table of docs/benchmarks.md."""

import argparse
import pkgutil
import subprocess
import sys
from pathlib import Path

from benchmarks.report import HEADER

AREAS = sorted(
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if "\ndef measure(" in Path(__file__).with_name(f"{module.name}.py").read_text()
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("areas", nargs="*", help=f"some of {', '.join(AREAS)}; default: all")
    areas = parser.parse_args().areas or AREAS
    if unknown := set(areas) - set(AREAS):
        parser.error(f"no benchmark is called {min(unknown)}; choose from {', '.join(AREAS)}")
    print(HEADER, flush=True)
    failed = False
    for area in areas:
        # A process each, so that one area's threads and heap don't weigh on the next.
        command = [sys.executable, "-m", f"benchmarks.{area}"]
        run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(run.stdout.partition(HEADER)[2].strip(), flush=True)
        failed |= run.returncode != 0
    return failed


if __name__ == "__main__":
    sys.exit(main())
