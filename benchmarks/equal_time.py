"""A whole `compress` beside Ultralytics' detectors that train for as long, all from scratch.

    OMP_NUM_THREADS=1 taskset -c 0 python benchmarks/equal_time.py --data SSDD

A recorded row is skipped. The config's steps fill --seconds on one core of a Zen 5: on other hardware, change
one to match the other.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers import score_test_subsets
from records import RESULTS, command_line, hardware, read_rows, record

from sarprune import Budget, Options
from sarprune.data.formats import load_dataset
from sarprune.data.splits import with_validation
from sarprune.deploy.evaluate import detect_samples
from sarprune.deploy.predictor import load_predictor
from sarprune.pipeline import stages
from sarprune.pipeline.settings import Settings, read_config
from sarprune.search.budget import parse_count
from sarprune.training.device import pick_device

PEERS = ("yolov5su", "yolo11n", "yolo26n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("equal-time.toml"))
    parser.add_argument("--max-macs", type=parse_count, default="0.1G")
    parser.add_argument("--seconds", type=float, default=420)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    settings, device = Settings.of(**read_config(options.config)), pick_device().type
    key = f"sarprune-{settings.imgsz}-{options.seconds:g}s-{'cpu' if device == 'cpu' else 'gpu'}"
    if key not in read_rows(path := options.out / "peers.json"):
        # A resumed run would not show its whole time.
        with tempfile.TemporaryDirectory() as run:
            started, budget = time.perf_counter(), Budget(max_macs=options.max_macs)
            job = Options(run=run, data=options.data, config=options.config)
            pruned = stages.compress(budget, job)["pruned"]
            row = {"model": "sarprune", "train_seconds": time.perf_counter() - started}
            dataset = with_validation(load_dataset(options.data))
            found = detect_samples(load_predictor(pruned["model"]), dataset.split("test"))
        row |= {name: pruned[name] for name in ("imgsz", "params", "macs", "simulated")}
        row |= {"hardware": hardware(device), "command": command_line(), **score_test_subsets(found, dataset)}
        record(path, key, row)
    shared = {"data": options.data, "seconds": options.seconds, "out": options.out}
    shared |= {"imgsz": settings.imgsz, "batch": settings.batch}
    words = [word for name, value in shared.items() for word in (f"--{name}", str(value))]
    subprocess.run([sys.executable, Path(__file__).with_name("peers.py"), *PEERS, *words], check=True)


if __name__ == "__main__":
    main()
