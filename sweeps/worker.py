"""``dgproto train`` as a launcher's child: when its standard input closes, it saves and stops.

The system closes that pipe however the launcher dies, so no job is ever left running unwatched.
"""

import os
import signal
import sys
import threading

from dgproto_algo.cli.main import main


def _stop_with_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_launcher, daemon=True).start()
    sys.exit(main(["train", *sys.argv[1:]]))
