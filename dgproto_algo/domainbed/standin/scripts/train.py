"""``python -m domainbed.scripts.train`` without a checkout is ``dgproto train``."""

import sys

from dgproto_algo.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
