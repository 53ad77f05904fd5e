"""Runs `latentloom train`. This is the file that tools/train.sh starts."""

import sys

from latentloom.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
