"""``python collect_results.py --input_dir DIR`` is ``dgproto collect``."""

import sys

from dgproto_algo.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["collect", *sys.argv[1:]]))
