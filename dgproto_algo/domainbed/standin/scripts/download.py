"""DomainBed's download script, for the paper's two benchmarks."""

import sys

from dgproto_algo.cli.download import DOWNLOADS
from dgproto_algo.cli.main import Parser, main

if __name__ == "__main__":
    parser = Parser(prog="python -m domainbed.scripts.download", description=__doc__)
    parser.add_argument("--data_dir", required=True)
    data_dir = parser.parse_args().data_dir
    sys.exit(max([main(["download", name, f"--data_dir={data_dir}"]) for name in DOWNLOADS]))
