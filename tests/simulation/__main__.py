"""`python -m tests.simulation 10000` runs that many schedules; `--seed N` prints one, call by call."""

import argparse
import sys

from tests.simulation.soak import run_schedules
from tests.simulation.world import World


def replay(seed):
    world = World(seed)
    try:
        world.run()
    finally:
        for who, what, outcome in world.network.trace:
            print(f"{who:12}", *what, outcome, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=1000)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--first-seed", type=int, default=0, help="continue a soak from this seed")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        replay(arguments.seed)
    else:
        sys.exit(bool(run_schedules(arguments.count, arguments.first_seed)))
