"""Top a folder of class images up to a count, for prior preservation."""

import sys

from latentloom.cli import main

if __name__ == "__main__":
    sys.exit(main(["class-images", *sys.argv[1:]]))
