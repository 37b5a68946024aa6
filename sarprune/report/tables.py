"""The page's figures: the headline, the before-and-after table, the final race and the boards."""

from collections.abc import Callable
from typing import Any

from sarprune.report.boards import Board
from sarprune.report.contents import Contents, Stage
from sarprune.report.markup import Html, join, swatch, table, tag
from sarprune.search.budget import format_count

Format = Callable[[Any], str]
SCORE, MS = "{:.3f}".format, "{:.2f} ms".format
COLUMNS: dict[str, tuple[str, Format]] = {
    "Parameters": ("params", format_count),
    "MACs": ("macs", format_count),
    "Input": ("imgsz", "{} px".format),
    "File": ("file_bytes", lambda size: f"{size / 1e6:.2f} MB"),
    "AP50": ("ap50", SCORE),
    "AP": ("ap", SCORE),
    "Precision": ("precision", SCORE),
    "Recall": ("recall", SCORE),
}


def shown(values: dict[str, Any], key: str, write: Format) -> str | None:
    return None if values.get(key) is None else write(values[key])


def noted(text: object, note: object) -> Html:
    return join(text, tag("small", note) if note else None)


def factor(before: float, after: float, down: str, up: str) -> str:
    return f"{before / after:.1f}x {down}" if after <= before else f"{after / before:.1f}x {up}"


def headline(contents: Contents) -> Html | None:
    if not (contents.base and contents.pruned):
        return None
    before, after, cards = contents.base.figures, contents.pruned[0].figures, []

    def card(title: str, old: str, new: str, change: str) -> None:
        cards.append(tag("div.card", tag("span", title), tag("strong", new), tag("small", f"{change} {old}")))

    for title in ("Parameters", "MACs", "AP50", "AP"):
        key, write = COLUMNS[title]
        if key in before and key in after:
            old, new = before[key], after[key]
            change = (
                f"{new - old:+.3f} from" if write is SCORE else factor(old, new, "fewer", "more") + " than"
            )
            card(title, write(old), write(new), change)
    if timed := after.get("cpu_latency_ms"):
        change = factor(timed["base"], timed["pruned"], "faster", "slower")
        card("CPU latency", MS(timed["base"]), MS(timed["pruned"]), f"{change} than")
    return tag("div.cards", *cards)


def cpu_latency(stage: Stage, contents: Contents) -> Html | str | None:
    """Each pruned model was timed beside the base, so its speed-up comes from that pair."""
    if stage is contents.base:
        timed = contents.pruned[0].result.get("cpu_latency_ms", {}) if contents.pruned else {}
        return shown(timed, "base", MS)
    if not (timed := stage.result.get("cpu_latency_ms")):
        return None
    return noted(MS(timed["pruned"]), factor(timed["base"], timed["pruned"], "faster", "slower"))


def target_latency(stage: Stage, _: Contents) -> Html | None:
    if not (latency := stage.result.get("latency")):
        return None
    how = "measured" if latency["source"] == "measured" else "an estimate"
    return tag("span", noted(MS(latency["ms"]), f"{latency['target']}, {how}"), title=latency["source"])


def finetuning(stage: Stage, _: Contents) -> str | None:
    if "score_before_finetuning" not in stage.result:
        return None
    return f"{stage.result['score_before_finetuning']:.3f} to {stage.result['score']:.3f}"


def comparison(contents: Contents) -> Html:
    models = contents.models
    columns: dict[str, list[Any]] = {"Model": [swatch(stage.colour, stage.label) for stage in models]}
    for title, (key, write) in COLUMNS.items():
        columns[title] = [shown(stage.figures, key, write) for stage in models]
    for title, cell in {"CPU": cpu_latency, "Target": target_latency, "Fine-tuning": finetuning}.items():
        columns[title] = [cell(stage, contents) for stage in models]
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    return table(filled, zip(*filled.values(), strict=True))


def breakdown(stages: list[Stage]) -> Html:
    rows = [
        [f"AP, {size}", *(shown(stage.figures, f"ap_{size}", SCORE) for stage in stages)]
        for size in ("small", "medium", "large")
    ] + [
        [f"AP50, {name}", *(shown(stage.figures["ap50_by_class"], name, SCORE) for stage in stages)]
        for name in stages[0].card["classes"]
    ]
    return table(["", *(stage.label for stage in stages)], rows)


def race(stage: Stage) -> Html:
    result, rows, numbers = stage.result, [], dict[str, int]()
    uniform = result["encoding"] if result.get("uniform_won") else result.get("uniform")
    for entrant in result["race"]:
        encoding, weights = entrant["encoding"], entrant["weights"]
        number = numbers.setdefault(str(encoding), len(numbers) + 1)
        won = (encoding, weights) == (result["encoding"], result["weights"])
        rows.append(
            [
                join(
                    "Uniform" if encoding == uniform else f"Entrant {number}",
                    tag("em", "won") if won else None,
                ),
                {"base": "Base", "pruningnet": "PruningNet", "steered": "Steered PruningNet"}[weights],
                f"{sum(encoding['blocks'])} of {len(encoding['blocks'])}",
                f"{encoding['imgsz']} px",
                SCORE(entrant["score"]),
            ]
        )
    return table(["Network", "Weights from", "Blocks", "Input", "Validation score"], rows)


def front_points(front: dict[str, Any]) -> Html:
    columns: dict[str, tuple[str, Format]] = {
        "Point": ("point", str),
        "Validation score": ("fitness", SCORE),
        **{title: COLUMNS[title] for title in ("Parameters", "MACs")},
    }
    if front["cost"] == "predicted_latency_ms":
        columns["Estimated latency" if front["estimated"] else "Predicted latency"] = (front["cost"], MS)
    return table(
        columns, ([shown(point, *column) for column in columns.values()] for point in front["points"])
    )


def board_row(board: Board) -> list[object]:
    manifest = board.results["manifest"]
    export, check, bench = manifest["export"], board.results.get("verify", {}), board.results.get("bench", {})
    machine = bench or check
    model = (board.model or "A model from elsewhere") + " (simulated scenes)" * manifest["card"]["simulated"]
    setup = ", ".join(str(machine[key]) for key in ("runtime", "gpu", "power_mode") if machine.get(key))
    verdict = "passed" if check.get("passed") else tag("b.failed", "FAILED")
    return [
        noted(board.name, model),
        noted(manifest["target"], machine.get("precision", manifest["precision"])),
        noted(SCORE(export["exported_ap"]), f"PyTorch {export['pytorch_ap']:.3f}")
        if "exported_ap" in export
        else None,
        verdict if check else None if bench else "not run",
        *(
            noted(MS(bench[f"{part}latency_ms"]), shown(bench, f"{part}fps", "{:.0f} FPS".format))
            if f"{part}latency_ms" in bench
            else None
            for part in ("", "end_to_end_")
        ),
        noted(machine.get("hardware"), setup) or None,
    ]


def deployments(boards: list[Board]) -> Html:
    header = ["Bundle", "Target", "Validation AP", "Output check", "Network", "End to end", "Measured on"]
    return table(header, map(board_row, boards))
