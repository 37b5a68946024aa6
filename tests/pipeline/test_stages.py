"""The main job on a tiny configuration, from the API and from the command line."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from sarprune import Budget, Options, load_model
from sarprune.cli import main
from sarprune.pipeline import stages
from sarprune.pipeline.run import Run
from sarprune.training import store

CONFIG = """
preset = "demo"
imgsz = 64
batch = 8
detector = { width = 0.0625, depths = [0, 1, 1, 0, 0] }
train = { steps = 40 }
pruningnet = { steps = 4 }
search = { steering_steps = 3, candidates = 6, population = 2, parents = 2, finalists = 1, race_steps = 1 }
finetune = { steps = 2 }
"""


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "tiny.toml").write_text(CONFIG)
    options = Options(run=folder / "run", data=scenes.root, config=folder / "tiny.toml", device="cpu")
    stages.train_pruningnet(options)
    return options


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A copy of the trained run, as the default run of the working directory."""
    monkeypatch.chdir(tmp_path)
    return Run(shutil.copytree(trained.run, "runs/default"))


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(line, code=0):
        monkeypatch.setattr(sys, "argv", ["sarprune", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == code, printed.err
        return printed.err if code else json.loads(printed.out) if "--json" in line else printed.out

    return call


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
    assert 0.5 <= second["pruned"]["pruned_ratio"] < 0.8
    assert (
        run.winner().read_bytes()
        != first
        == (run.stage("search-ratio0.8") / "model.safetensors").read_bytes()
    )


def test_a_search_from_before_steering_stands(run, cli, trained):
    cli("search --ratio 0.8")
    winner = run.winner().read_bytes()
    for path in (run.path / "run.json", run.stage("search-ratio0.8") / "settings.json"):
        recorded = json.loads(path.read_text())
        del recorded.get("settings", recorded)["search"]["steering_steps"]
        path.write_text(json.dumps(recorded))
    for options in (f"--config {trained.config}", ""):
        cli(f"search --ratio 0.8 {options}")
        assert run.winner().read_bytes() == winner


def test_test_images_never_reach_training_or_the_search(trained, scenes, tmp_path, monkeypatch, device):
    read, read_image = set(), store.read_image
    monkeypatch.setattr(store, "read_image", lambda path, *more: read.add(path) or read_image(path, *more))
    options = replace(trained, run=tmp_path, device=device, settings={"train": {"steps": 2}})
    result = stages.compress(Budget(max_params=3e4), options)
    assert read == {sample.image for split in ("train", "val") for sample in scenes.split(split)}
    assert not read & {sample.image for sample in scenes.split("test")}
    assert result["pruned"]["params"] <= 3e4 and result["pruned"]["split"] == "test"


def test_a_point_of_the_front_and_a_baseline_can_be_fine_tuned(run, cli):
    front = cli("search --pareto --json")
    assert (run.path / "pareto.png").read_bytes().startswith(b"\x89PNG")
    assert cli("search --pareto --point 0 --json")["pruned"]["macs"] == front["points"][0]["macs"]
    assert "no point 99" in cli("search --pareto --point 99", 2)
    cli("prune --method uniform --max-macs 2M")
    assert load_model(run.path / "pruned-uniform.safetensors").card.provenance["method"] == "uniform"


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
        ("train --preset fast", "demo, quick, full"),
        ("train --imgsz 100", "multiple of 32"),
        ("train --device cuda:99", "no device"),
        ("search --ratio 0.8 --target nano", "no target"),
        ("search --ratio 0.8 --profile board.json", "--max-latency"),
        ("search", "Give a budget"),
        ("search --ratio 80", "between 0 and 1"),
        ("search --ratio 0.05", "--max-width"),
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
    run = Run(tmp_path)
    with subprocess.Popen([sys.executable, "-c", eager, *words]) as process:
        while process.poll() is None and not (run.stage("train") / "checkpoint.pt").exists():
            time.sleep(0.01)
        process.kill()
    assert (run.stage("train") / "checkpoint.pt").exists() and not run.detector.exists()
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
