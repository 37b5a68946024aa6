"""Validation AP behind the training defaults: a small detector, with one setting changed at a time.

python benchmarks/defaults.py --data SSDD [VARIANT ...]
"""

import argparse
import tempfile
from pathlib import Path

from records import RESULTS, command_line, hardware, read_rows, record

from sarprune import Options
from sarprune.deploy.evaluate import evaluate
from sarprune.deploy.predictor import torch_predictor
from sarprune.pipeline.job import Job
from sarprune.pipeline.settings import merge
from sarprune.training.loop import Trainer, train

SMALL = {
    "imgsz": 256,
    "detector": {"width": 0.125, "depths": [0, 1, 1, 1, 1]},
    "train": {"steps": 600, "lr": 1e-2},
}
VARIANTS = {
    "default": {},
    "another seed": {"seed": 1},
    "pooled ASFF": {"detector": {"asff": "pooled"}},
    "no focal loss": {"detector": {"focal": False}},
    "no voting": {"detector": {"voting": False}},
    "flips to the end": {"augment": {"flips_until": 1.0}},
    "windows at random": {"augment": {"on_ship": 0.0}},
    "AdamW": {"train": {"optimizer": "adamw", "lr": 4e-3}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--data", type=Path, required=True)
    options, path = parser.parse_args(), RESULTS / "defaults.json"
    for name in options.variants:
        if name not in read_rows(path):
            with tempfile.TemporaryDirectory() as run:
                job = Job(
                    Options(run=run, data=options.data, preset="quick", settings=merge(SMALL, VARIANTS[name]))
                )
                train(name, Trainer(job.detector, job.task, job.settings.train, seed=job.settings.seed))
                scores = evaluate(torch_predictor(job.detector), job.dataset, "val")
            record(path, name, scores | {"hardware": hardware(job.device.type), "command": command_line()})


if __name__ == "__main__":
    main()
