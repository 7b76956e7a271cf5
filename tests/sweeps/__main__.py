"""Compares fastexec with eager on torch's OpInfo and ModuleInfo databases, and on random programs."""

import argparse
import gc
import sys

import tabulate
import torch

from tests.sweeps import databases, derived_sizes, programs
from tests.sweeps.routes import EXECUTORS, ROUTES, VERDICTS, sweep

SWEEPS = {
    "operators": databases.operator_cases,
    "modules": databases.module_cases,
    "programs": programs.cases,
    "sizes": programs.cases_with_changing_sizes,
    "derived_sizes": derived_sizes.cases,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=SWEEPS)
    parser.add_argument("names", nargs="*", help="of operators or modules, or the numbers of programs")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=EXECUTORS)
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples, their dtypes and the programs")
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--verbose", action="store_true", help="also say why a case did not run natively")
    given = parser.parse_args()

    def report(case, route, verdict, reason):
        if verdict == "DIFFERS" or (reason and given.verbose):
            print(f"{verdict:9}{case.name}, on {route}: {reason}", flush=True)

    torch.set_num_threads(1)
    gc.freeze()
    counts, faults = sweep(SWEEPS[given.sweep](given.seed, given.share, given.names), given.routes, report)
    rows = [[route, found.total(), *(found[verdict] for verdict in VERDICTS)] for route, found in counts.items()]
    print(tabulate.tabulate(rows, [given.sweep, "cases", *VERDICTS]), end="\n\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
