"""`latentloom train`, for tools/train.sh."""

import sys

from latentloom.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
