"""``python -m dgproto_algo`` is the ``dgproto`` command."""

import sys

from dgproto_algo.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
