"""Putting the page together."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from sarprune.deploy.evaluate import OPERATING_CONF
from sarprune.files import atomic
from sarprune.pipeline.run import DEFAULT_RUN, SIMULATED, Run
from sarprune.report import sections, tables
from sarprune.report.boards import find_boards
from sarprune.report.contents import Contents, Stage
from sarprune.report.detections import Outcome, held_out, outcomes_of
from sarprune.report.gallery import gallery
from sarprune.report.markup import Html, join, tag
from sarprune.runtime.errors import SarpruneError

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
Section = tuple[str, str, Html | None]
"""A title, what the reader needs to know, and the body."""


class Inspection:
    """Every finished detector's outcomes on the run's images, or else the `problem` that prevents them."""

    def __init__(self, contents: Contents, device: str | None) -> None:
        self.outcomes: dict[Stage, list[Outcome]] = {}
        self.images, self.problem, self.simulated = "", "", contents.state.get("data") == SIMULATED
        detectors = [stage for stage in contents.models if stage.card]
        try:
            if (dataset := contents.run.dataset()) is None:
                return
            self.simulated = dataset.simulated
            split, samples = held_out(dataset, detectors[0].card["classes"] if detectors else dataset.classes)
        except (SarpruneError, OSError) as error:
            self.problem = str(error)
            return
        total = len(dataset.split(split))
        self.images = f"{len(samples)} of " * (len(samples) < total) + f"the {total} {split} images"
        if samples:
            self.outcomes = {stage: outcomes_of(stage, samples, device) for stage in detectors}


def comparison_note(contents: Contents) -> str:
    scored = next((stage.figures for stage in contents.models if "ap" in stage.figures), None)
    note = f"Accuracy is on the {scored['images']} {scored['split']} images. " if scored else ""
    if scored and scored["split"] == "val":
        note += "The data has no test split, and these images guided the search, so it is optimistic. "
    if any("cpu_latency_ms" in stage.result for stage in contents.pruned):
        note += "CPU is the network alone in ONNX Runtime, on the machine that pruned it. "
    return note + "Fine-tuning is the validation score before and after it." * bool(contents.pruned)


def all_sections(contents: Contents, seen: Inspection, brought: Sequence[Path]) -> list[Section]:
    featured, boards = contents.featured, find_boards(contents, brought)
    score = " A detector's validation score is its AP." * bool(contents.state)
    return [
        (
            "Before and after" if contents.pruned else "Base detector",
            comparison_note(contents),
            join(tables.headline(contents), tables.comparison(contents)) if contents.models else None,
        ),
        (
            "Detections",
            f"{featured and featured.label}, on {seen.images}, at confidence {OPERATING_CONF} and IoU 0.5.",
            gallery(seen.outcomes[featured], featured) if featured in seen.outcomes else None,
        ),
        (
            "Channels kept",
            "Each bar is a layer, or layers that share their channels. Grey is the base's width.",
            sections.channels(contents),
        ),
        ("Precision and recall", f"On {seen.images}.", sections.accuracy(seen.outcomes)),
        (
            "Search",
            "The line is the best candidate so far. The best few then race the uniform network in a short "
            f"training, and the winner races a cut of the base's weights.{score}",
            sections.searches(contents),
        ),
        (
            "Pareto front",
            "Grey dots are candidates. The numbers are for --point.",
            sections.fronts(contents),
        ),
        ("Training", score.strip(), sections.training(contents)),
        (
            "Deployment",
            "Validation AP is the ONNX file's, scored where it was exported. Timings are medians.",
            tables.deployments(boards) if boards else None,
        ),
    ]


def introduction(contents: Contents, seen: Inspection, simulated: bool) -> Html:
    settings, data = contents.state.get("settings", {}), contents.state.get("data")
    facts = [
        settings and Path(settings["model"]).name,
        settings and f"preset {settings['preset']}",
        data and ("simulated scenes" if data == SIMULATED else Path(data).name),
    ]
    unfinished = [stage.label.removesuffix(" (unfinished)") for stage in contents.stages if not stage.result]
    notices = [
        simulated
        and "Trained on simulated scenes. These figures say nothing about accuracy on real SAR images.",
        not contents.models and "No model has finished training yet.",
        unfinished and f"Not finished: {'; '.join(unfinished)}. Rerun a command to resume it.",
        seen.problem
        and "The run's data could not be read, so there are no detections or precision-recall curves.",
    ]
    return tag(
        "header",
        tag("h1", tag("span", "sarprune "), contents.run.path.resolve().name),
        tag("p", ", ".join(filter(None, facts))),
        *(tag("p.notice", notice) for notice in notices if notice),
    )


def write_report(
    run: Path | str = DEFAULT_RUN,
    out: Path | str | None = None,
    *,
    boards: Sequence[Path | str] = (),
    device: str | None = None,
) -> dict[str, Any]:
    """Write one self-contained page about a run at any stage, by default as its `report.html`.

    Each of `boards` is a copy of a bundle that was run on a board, or its results folder.
    """
    contents = Contents(Run(run))
    path = Path(out or contents.run.path / "report.html")
    if path.suffix.lower() != ".html":
        raise SarpruneError(f"{path} cannot take the report. Give --out a name that ends in .html.")
    seen = Inspection(contents, device)
    simulated = seen.simulated or any(stage.card.get("simulated") for stage in contents.models)
    badge = tag("mark", "Trained on simulated scenes") if simulated else None
    parts = {
        title: tag("section", tag("h2", title, badge), tag("p.note", note), body)
        for title, note, body in all_sections(contents, seen, [Path(board) for board in boards])
        if body
    }
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", **{"http-equiv": "Content-Security-Policy"}, content=POLICY),
        tag("title", f"sarprune: {contents.run.path.resolve().name}"),
        tag("style", Html((files("sarprune.report") / "style.css").read_text(encoding="utf-8"))),
    )
    page = tag("html", head, tag("body", introduction(contents, seen, simulated), *parts.values()), lang="en")
    with atomic(path) as partial:
        partial.write_text(f"<!doctype html>\n{page}\n", encoding="utf-8", errors="replace")
    return {
        "report": str(path),
        "bytes": path.stat().st_size,
        "sections": list(parts),
        "simulated": simulated,
        "problems": [seen.problem] if seen.problem else [],
    }
