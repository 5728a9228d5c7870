"""Runs join.py on two ranks of mp.spawn and on one of subprocess."""

import os
import subprocess
import sys

import join
import torch.multiprocessing


def main(rank):
    os.environ["RANK"] = str(rank)
    join.main(sys.argv[1:])


if __name__ == "__main__":
    os.environ["WORLD_SIZE"] = "3"
    with subprocess.Popen(
        [sys.executable, join.__file__, *sys.argv[1:]], env={**os.environ, "RANK": "2"}
    ) as third:
        try:
            torch.multiprocessing.spawn(main, nprocs=2)
            sys.exit(third.wait())
        finally:
            third.kill()
