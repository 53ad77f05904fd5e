"""Generate class (regularization) images for prior preservation, until a folder has enough."""

import sys

from latentloom.cli import main

if __name__ == "__main__":
    sys.exit(main(["class-images", *sys.argv[1:]]))
