"""The main job on a tiny configuration, from the API and from the command line."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from sarprune import Budget, Options, load_model
from sarprune.pipeline import stages
from sarprune.pipeline.run import Run
from sarprune.prune.cost import count_macs
from sarprune.training import store
from sarprune.training.detection import DetectionTask


def test_search_and_deploy_as_typed_and_a_second_budget_keeps_the_first(run, cli):
    table = cli("search --ratio 0.8")
    assert all(word in table for word in ("Parameters", "MACs", "File size", "Latency", "AP50", "simulated"))
    first = run.winner().read_bytes()
    cli("deploy --target tx2")
    exported, original = (
        cli(f"info {path} --json") for path in (run.path / "deploy/tx2/model.onnx", run.winner())
    )
    assert exported["pruned_ratio"] >= 0.8 and exported["macs"] == original["macs"]

    second = cli("search --ratio 0.5 --json")
    assert second["pruned"]["pruned_ratio"] >= 0.5 and second["pruned"]["macs"] > original["macs"]
    assert run.winner().read_bytes() != first == run.stage("search-ratio0.8").model.read_bytes()


def test_accuracy_survives_pruning(scenes, tmp_path, device):
    settings = {
        "imgsz": 64,
        "detector": {"width": 0.0625, "depths": [0, 1, 1, 0, 0], "spp": False, "asff": "off"},
        "train": {"steps": 200},
        "pruningnet": {"steps": 40},
        "search": {"steering_steps": 10, "candidates": 4, "population": 2, "finalists": 1, "race_steps": 5},
        "finetune": {"steps": 100},
    }
    options = Options(run=tmp_path, data=scenes.root, preset="demo", device=device, settings=settings)
    result = stages.compress(Budget(ratio=0.4), options)
    base, pruned = result["base"], result["pruned"]
    assert pruned["params"] < 0.6 * base["params"]
    assert base["ap50"] > 0.6 and pruned["ap50"] > base["ap50"] - 0.15


def test_test_images_never_reach_training_or_the_search(trained, scenes, tmp_path, monkeypatch, device):
    read, open_image = set(), store.open_image
    monkeypatch.setattr(store, "open_image", lambda path, *more: read.add(path) or open_image(path, *more))
    options = replace(trained, run=tmp_path, device=device, settings={"train": {"steps": 2}})
    result = stages.compress(Budget(max_params=3e4), options)
    assert read == {sample.image for split in ("train", "val") for sample in scenes.split(split)}
    assert not read & {sample.image for sample in scenes.split("test")}
    assert result["pruned"]["params"] <= 3e4 and result["pruned"]["split"] == "test"


def test_a_point_of_the_front_and_a_baseline_can_be_fine_tuned(run, cli):
    front = cli("search --pareto --json")
    for model in front["models"]:
        assert model["macs"] == front["points"][model["point"]]["macs"] and model["latency_ms"] > 0
        assert load_model(model["model"]).card.provenance["method"] == "pareto"
    assert front["models"] and "Fine-tuned" in cli("search --pareto")
    assert (run.path / "pareto.png").read_bytes().startswith(b"\x89PNG")
    assert cli("search --pareto --point 0 --json")["pruned"]["macs"] == front["points"][0]["macs"]
    assert "no point 99" in cli("search --pareto --point 99", 2)
    cli("prune --method uniform --max-macs 2M")
    assert load_model(run.path / "pruned-uniform.safetensors").card.provenance["method"] == "uniform"


@pytest.mark.parametrize("least_macs", [1.5e6, 1e12])
def test_max_drop_gives_the_fastest_trial_that_holds_or_else_the_base(run, cli, monkeypatch, least_macs):
    """Here a network scores well if it is large enough, as the base is."""
    base_macs = cli(f"info {run.detector} --json")["macs"]

    def score(task, model, imgsz):
        macs = count_macs(model, task.example(imgsz).to(task.device))
        return torch.tensor(0.5 * min(1, macs / min(least_macs, base_macs)) ** 2)

    monkeypatch.setattr(DetectionTask, "score", score)
    result = cli("search --max-drop 0.01 --target tx2 --device cpu --json")
    good = [trial["latency_ms"] for trial in result["drop"]["trials"] if trial["score"] >= 0.49]
    assert result["drop"]["base_score"] == 0.5 and result["score"] >= 0.49
    if least_macs < base_macs:
        assert least_macs * 0.98 < result["pruned"]["macs"] < base_macs
        assert result["latency"]["ms"] == pytest.approx(min(good))
    else:
        assert "nothing was pruned" in cli("search --max-drop 0.01 --target tx2 --device cpu")
    assert "at most 0.01 AP lost" in (cli("report") and (run.path / "report.html").read_text())


def test_a_jetson_latency_without_a_profile_is_called_an_estimate(run, cli):
    assert "--max-latency" in cli("search --max-latency 0.001 --target tx2", 2)
    cli("train-pruningnet --max-width 1 --overwrite")
    assert "estimate" in cli("search --max-latency 5 --target tx2")


def test_other_settings_are_refused_and_overwriting_loses_nothing(run, cli, tmp_path):
    before = run.detector.read_bytes()
    cli("train")
    assert "imgsz was 64, and is now 96" in cli("train --imgsz 96", 2)
    (tmp_path / "bad.toml").write_text("detector = { wdth = 1 }")
    assert "no setting detector.wdth" in cli("train --config bad.toml --overwrite", 2)
    assert run.detector.read_bytes() == before

    (tmp_path / "short.toml").write_text("\ufefftrain = { steps = 1 }\r\n", encoding="utf-8")
    cli("train --config short.toml --overwrite")
    assert not run.pruningnet.exists()
    assert [path.read_bytes() for path in run.path.glob("replaced/*/detector.safetensors")] == [before]


@pytest.mark.parametrize(
    "line, message",
    [
        ("search --ratio 0.8 --run empty", "Run `sarprune train-pruningnet` first"),
        ("prune --method ns --ratio 0.8 --run empty", "Run `sarprune train` first"),
        ("deploy --target tx2", "Run `sarprune search` first"),
        ("train --run new --data nowhere", "nowhere"),
        ("train --run new --data empty", "empty"),
        ("train --model yolov9", "improved-yolov3"),
        ("train --model ultralytics --imgsz 416 --overwrite", "Give a model file"),
        ("train --preset fast", "demo, quick, full"),
        ("train --imgsz 100", "multiple of 32"),
        ("train --device cuda:99", "no device"),
        ("search --ratio 0.8 --target nano", "no target"),
        ("search --ratio 0.8 --profile board.json", "--max-latency"),
        ("search", "Give a budget"),
        ("search --max-drop 1", "such as 0.01"),
        ("search --pareto --max-drop 0.01", "Give a front a limit on cost"),
        ("search --ratio 80", "between 0 and 1"),
        ("search --max-params 1G", "--max-width"),
        ("search --max-macs lots", "0.35G"),
        ("search --max-params 10", "The tightest that can be met is --max-params"),
        ("prune --method magic --ratio 0.8", "thinet"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(run, cli, tmp_path, line, message):
    (tmp_path / "empty").mkdir()
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    assert message in cli(line, 2)
    assert {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()} == before


def test_a_moved_dataset_is_accepted_and_a_changed_one_refused(run, cli, scenes, tmp_path):
    moved = shutil.copytree(scenes.root, tmp_path / "moved")
    cli("train --data moved")
    assert run.dataset().root == moved
    label = next(path for path in sorted(moved.rglob("train*.xml")) if "<object>" in path.read_text())
    label.write_text("<annotation></annotation>")
    assert "data was" in cli("search --ratio 0.8 --overwrite", 2)


def test_corrupt_files_are_named(run, cli, scenes):
    run.pruningnet.write_bytes(run.pruningnet.read_bytes()[:-9])
    assert "pruningnet.safetensors is damaged" in cli("search --ratio 0.8", 2)
    image = sorted(shutil.copytree(scenes.root, run.path / "copy").rglob("train*.jpg"))[0]
    image.write_bytes(b"not an image")
    assert image.name in cli(f"train --run new --data {run.path / 'copy'}", 2)


def test_a_killed_run_resumes_to_the_same_model(trained, tmp_path):
    eager = "from sarprune.training import loop; loop.CHECKPOINT_SECONDS = 0; import sarprune.__main__"
    words = [
        "train",
        "--run",
        tmp_path,
        "--data",
        trained.data,
        "--config",
        trained.config,
        "--device",
        "cpu",
    ]
    run, checkpoint = Run(tmp_path), tmp_path / "stages/train/checkpoint.pt"
    with subprocess.Popen([sys.executable, "-c", eager, *words]) as process:
        while process.poll() is None and not checkpoint.exists():
            time.sleep(0.01)
        process.kill()
    assert checkpoint.exists() and not run.detector.exists()
    stages.train(Options(run=tmp_path, device="cpu"))
    assert run.detector.read_bytes() == Run(trained.run).detector.read_bytes()


def test_two_ranks_find_the_winner_that_one_process_finds(run, trained):
    shared = Run(shutil.copytree(trained.run, "shared"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "--", "sarprune"]
    words = ["search", "--ratio", "0.7", "--device", "cpu", "--run", shared.path, "--json"]
    printed = subprocess.check_output(
        [*torchrun, *words], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=200
    )
    assert json.loads(printed)["pruned"]["pruned_ratio"] >= 0.7
    stages.search(Budget(ratio=0.7), Options(device="cpu"))
    alone, together = (each.result("search-ratio0.7") for each in (run, shared))
    assert all(alone[key] == together[key] for key in ("encoding", "fitness", "race"))


def test_help_does_not_load_torch():
    code = "import sys, sarprune.cli; sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
