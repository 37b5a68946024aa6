"""Rewrite the tables of docs/measurements.md, and the README's plot and picture, from results/."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from records import RESULTS, markdown_table, read_rows

from sarprune.data.drawing import draw_boxes
from sarprune.data.images import open_image, write_image
from sarprune.data.simulate import simulate_scene
from sarprune.deploy.predictor import load_predictor
from sarprune.search.budget import format_count

DOCS = Path(__file__).parents[1] / "docs"
MARKED = re.compile(r"(<!-- table: (\S+) -->).*?<!-- end -->", re.DOTALL)
YOLO11N = "yolo11n-416-100e-gpu"
SUBSETS = ("test", "test_inshore", "test_unleaked")
ARMS = ("search", "random", "steered", "uniform", "thinet", "lamp", "ns", "grid")
Rows = Iterator[list[Any]]


def results(name: str) -> dict[str, Any]:
    return read_rows(RESULTS / f"{name}.json")


def size(row: dict[str, Any]) -> list[str]:
    return [format_count(row["params"]), format_count(row["macs"])]


def pair(row: dict[str, Any]) -> str:
    return f"{row['ap50']:.3f} / {row['ap']:.3f}"


def shipped() -> Rows:
    yield ["Model", "Parameters", "MACs", "SSDD", "Inshore", "Without leaks", "HRSID"]
    for name, row in results("shipped").items():
        yield [f"`{name}`", *size(row), *(pair(row[subset]) for subset in (*SUBSETS, "hrsid"))]
    peer = results("peers")[YOLO11N]
    yield ["YOLO11n", *size(peer), *(pair(peer[subset]) for subset in SUBSETS)]


def shipped_latency() -> Rows:
    yield ["Model", "Input", "Network", "Pixels to boxes", "YOLO11n", "YOLO26n"]
    for name, row in results("shipped").items():
        ms, (rows, columns) = row["ms"], row["input_shape"]
        peers = (f"{ms[peer]:.1f} ms ({ms[peer] / ms['network']:.1f}x)" for peer in ("yolo11n", "yolo26n"))
        yield [
            f"`{name}`",
            f"{columns} x {rows}",
            f"{ms['network']:.2f} ms",
            f"{ms['pixels_to_boxes']:.2f} ms",
            *peers,
        ]


def pipeline() -> Rows:
    yield ["Run", "Model", "Parameters", "MACs", "AP50 / AP", "ms", "Training"]
    for name, run in sorted(results("pipeline").items()):
        # A --max-drop search repeats the time of the point that it chose.
        stages = {stage: row for stage, row in run["stages"].items() if not stage.startswith("search-drop")}
        result, seconds = run["result"], {stage: row.get("seconds", 0) for stage, row in stages.items()}
        times = {"base": seconds.pop("train"), "pruned": sum(seconds.values())}
        for kind, row in ({key: result[key] for key in times if key in result} or {"base": result}).items():
            latency = f"{row['latency_ms']:.2f}" if "latency_ms" in row else ""
            label = kind + ", simulated" * row["simulated"]
            trained = f"{times[kind]:.0f} s" if times[kind] >= 1 else ""
            yield [f"`{name}`", label, *size(row), pair(row), latency, trained]


def search(data: str) -> Rows:
    yield ["Budget", "Arm", "Seed", "Time", "Steps", "MACs", "ms", "Validation AP", "AP50 / AP"]
    rows = {tuple(name.split()): row for name, row in results(f"search-{data}").items()}
    for budget, arm, seed in sorted(
        rows, key=lambda key: ("ratio" not in key[0], key[0], ARMS.index(key[1]), key)
    ):
        row = rows[budget, arm, seed]
        limit = re.sub(r"latency(.*)-cpu", r"\1 ms", budget).replace("ratio", "ratio ")
        effort = f"{row['seconds']:.0f} s", row["steps"]
        costs = format_count(row["macs"]), f"{row['ms']:.2f}"
        yield [limit, arm, seed, *effort, *costs, row["val_ap"], pair(row)]


def search_ssdd() -> Rows:
    return search("ssdd")


def search_hrsid() -> Rows:
    return search("hrsid")


def ultralytics() -> Rows:
    yield ["Model", "Input", "Parameters", "MACs", "AP50 / AP", "Without NMS", "ms", "ms at 640 px"]
    labels = {"original": "", "longer": ", fine-tuned as long", "halved": ", halved"}
    for name, run in results("ultralytics_prune").items():
        for key, label in labels.items():
            row = run[key]
            scores = (pair(row[test]) if test in row else "" for test in ("test", "test_without_nms"))
            times = (f"{row[ms]:.2f}" for ms in ("ms", "ms_at_640"))
            yield [name.replace("yolo", "YOLO") + label, row["imgsz"], *size(row), *scores, *times]


def architectures() -> Rows:
    yield [
        "From",
        "Models",
        "sarprune passes",
        "Torch-Pruning passes",
        "Slowest trace",
        "Least prunable MACs",
    ]
    every = results("architectures").values()
    for source in dict.fromkeys(row["source"] for row in every):
        rows = [row for row in every if row["source"] == source]
        ours, theirs = (
            [row[tool] for row in rows if row[tool]["outcome"] == "passed"]
            for tool in ("sarprune", "torch_pruning")
        )
        slowest, least = max(x["trace_seconds"] for x in ours), min(x["removable"] for x in ours)
        yield [source, len(rows), len(ours), len(theirs), f"{slowest:.1f} s", f"{least:.0%}"]


def prediction() -> Rows:
    yield ["Input", "Program", "Seconds", "Peak MB"]
    scenes, titles = results("scenes"), {"chips": "SSDD's test images", "scene": "4,000 x 4,000"}
    rows = [
        (title, *row) for part, title in titles.items() for row in results("predict")[part]["rows"].items()
    ]
    rows += [(f"{row['width']:,} x {row['height']:,}", "sarprune", row) for row in scenes["size"]["rows"]]
    rows += [
        ("20,000 x 15,000, labelled", f"`train`, {scenes['training']['steps']} steps", scenes["training"])
    ]
    for title, program, row in rows:
        yield [title, program, f"{row['seconds']:.1f}", f"{row['peak_mb']:.0f}"]


def forms() -> Rows:
    yield ["Pixels", "AP50 / AP"]
    for name, row in results("scenes")["forms"]["rows"].items():
        yield [name, pair(row)]


def exports() -> Rows:
    yield ["Export", "AP50", "AP", "AP less PyTorch's", "Convolutions in INT8", "File"]
    rows = results("deploy")["accuracy"]
    for name, row in rows.items():
        if name in ("model", "hardware"):
            continue
        count, faster = row.get("int8_layers"), row.get("int8_speedup")
        share = f"{count} of {count + row['float_layers']}" if count else ""
        notes = ", imitated" * ("fp16" in name) + ", fine-tuned" * row.get("finetuned", False)
        notes += f", {faster:.2f} times as fast" if faster else ""
        change, file = row["ap"] - rows["pytorch"]["ap"], row.get("onnx_bytes")
        scores = f"{row['ap50']:.4f}", f"{row['ap']:.4f}", f"{change:+.4f}"
        yield [name + notes, *scores, share, f"{file / 1e6:.2f} MB" if file else ""]


def export_costs() -> Rows:
    yield ["Command", "Its CPU time", "The file's latency", "Test AP"]
    titles = {"export": "`export`", "export --nms": "`export --nms`", "YOLO11n": "Ultralytics', for YOLO11n"}
    for name, title in titles.items():
        row = results("deploy")["export"][name]
        yield [title, f"{row['seconds']:.1f} s", f"{row['ms']:.1f} ms", row.get("ap", "")]


def layer_table() -> Rows:
    yield ["Detector", "Measured over predicted", "Mean error after that factor", "Mean error of MACs alone"]
    for name in ("improved-yolov3", "lmsd-yolo"):
        row = results("deploy")["latency-model"][name]
        yield [
            f"`{name}`",
            f"{row['table_factor']:.2f}",
            f"{row['table_error']:.0%}",
            f"{row['macs_error']:.0%}",
        ]


TABLES = (
    shipped,
    shipped_latency,
    pipeline,
    search_ssdd,
    search_hrsid,
    ultralytics,
    architectures,
    prediction,
    forms,
    exports,
    export_costs,
    layer_table,
)


def plot(path: Path) -> None:
    """SSDD's test AP against latency on one core."""
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes, models = figure.subplots(), results("shipped")
    searched, baselines = {}, {}
    for name, row in results("search-ssdd").items():
        if (arm := name.split()[1]) not in ("random", "steered"):
            (searched if arm == "search" else baselines)[name] = row["ms"], row["ap"]
    groups = {
        "Shipped models": {name: (row["ms"]["network"], row["test"]["ap"]) for name, row in models.items()},
        "The search, 5 minutes on a CPU core": searched,
        "Baselines, trained as long": baselines,
        "Ultralytics": {
            "YOLO11n": (models["ssdd-tiny"]["ms"]["yolo11n"], results("peers")[YOLO11N]["test"]["ap"])
        },
    }
    for (label, points), marker in zip(groups.items(), "oDs^", strict=True):
        axes.plot(*zip(*points.values(), strict=True), marker, label=label)
        for name, point in points.items():
            if name not in searched | baselines:
                axes.annotate(name, point, xytext=(6, -3), textcoords="offset points", fontsize=8)
    axes.set(
        xscale="log", xlim=(0.45, 30), xlabel="Latency on one CPU core, ms", ylabel="AP on SSDD's test split"
    )
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20], labels=map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.legend(fontsize=8, loc="lower right")
    figure.savefig(path, dpi=130)


def picture(path: Path) -> None:
    """What `ssdd-nano` finds in a simulated scene."""
    pixels = simulate_scene(np.random.default_rng(0), 320)[0]
    found = load_predictor("ssdd-nano")([pixels[..., None]])[0]
    write_image(path, pixels)
    with open_image(path) as image:
        drawn = draw_boxes(image, found.boxes, 320, [f"{score:.2f}" for score in found.scores])
    write_image(path, drawn)


def main() -> None:
    tables, page = {table.__name__: markdown_table(table()) for table in TABLES}, DOCS / "measurements.md"
    text = MARKED.sub(lambda match: f"{match[1]}\n{tables[match[2]]}\n<!-- end -->", page.read_text("utf-8"))
    page.write_text(text, "utf-8")
    plot(DOCS / "images" / "front.png")
    picture(DOCS / "images" / "ships.png")


if __name__ == "__main__":
    main()
