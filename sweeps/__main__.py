"""``python -m sweeps launch | status GRID``."""

import sys

from sweeps.cli import main

if __name__ == "__main__":
    sys.exit(main())
