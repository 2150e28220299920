"""Time the reading and checking of a large manifest, up to the point where decoding starts."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

from dgproto_algo.data.load import read_table
from dgproto_algo.spec.flags import SourceFlags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "images").mkdir()
        for index in range(1000):
            (root / "images" / f"{index}.jpg").touch()
        with (root / "labels.csv").open("w") as file:
            print("path,label,domain,split,group,true_label", file=file)
            for row in range(rows):  # every path exists, by way of a link to the one folder
                if not row % 1000:
                    (root / f"folder_{row // 1000}").symlink_to("images")
                path, group = f"folder_{row // 1000}/{row % 1000}.jpg", row // 10
                split = ("val", "test", "train")[min(group % 10, 2)]
                cells = path, f"class {row % 997}", f"site {group % 7}", split, group
                print(*cells, f"class {row % 991}", sep=",", file=file)
        started = time.monotonic()
        table = read_table("Manifest", None, SourceFlags(manifest=[str(root / "labels.csv")]))
        seconds = time.monotonic() - started
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{len(table.paths):,} rows in {seconds:.1f} s and {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
