"""Set a RAL run's last held-out answers beside its warm start's, as its own verdict does.

The discriminator here reads another encoder than the judge's.

    python bench/writing.py runs/A runs/B
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.runs import logs
from tools.writing import verdict
from tools.writing.encoder import Encoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    runs = parser.parse_args().runs
    encoder = Encoder("sentence-transformers/all-mpnet-base-v2")
    for run in runs:
        first, *_, last = logs.ral_evaluations(run).values()
        before, after = (
            [(row["question"], row["answer"] or "", row["reference"]) for row in rows]
            for rows in (logs.warm_start_evaluation(run) or first, last)
        )
        changes = verdict.of_writing(before, after, encoder, None)
        print(run, verdict.describe(changes, "its start", len(after)), sep="\n")


if __name__ == "__main__":
    main()
