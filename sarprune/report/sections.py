"""The page's illustrated sections. Each gives None if the run has nothing for it yet."""

from itertools import groupby

from sarprune.report import charts, tables
from sarprune.report.contents import Contents, Stage
from sarprune.report.detections import Outcome, precision_recall
from sarprune.report.markup import Html, join, swatch, tag


def legend(stages: list[Stage]) -> Html:
    return tag("p.legend", *(swatch(stage.colour, stage.label) for stage in stages))


def panel(title: str, *body: Html) -> Html:
    return tag("div", tag("h3", title), *body)


def grid(panels: list[Html]) -> Html | None:
    return tag("div.grid", *panels) if panels else None


def curves(title: str, stages: list[Stage], key: str, measure: str) -> list[Html]:
    lines = {
        stage: (stage.colour, [entry["step"] for entry in entries], [entry[key] for entry in entries])
        for stage in stages
        if (entries := [entry for entry in stage.history if key in entry])
    }
    return (
        [panel(title, charts.training(list(lines.values()), measure), legend(list(lines)))] if lines else []
    )


def training(contents: Contents) -> Html | None:
    base, net = ([s for s in contents.stages if s.kind == kind] for kind in ("train", "pruningnet"))
    pruned = [stage for stage in contents.stages if stage not in base + net]
    return grid(
        curves("Base detector", base, "loss", "Loss")
        + curves("PruningNet", net, "loss", "Loss")
        + curves("Fine-tuning", pruned, "loss", "Loss, with distillation")
        + curves("Validation", base + pruned, "score", "Validation score")
    )


def searches(contents: Contents) -> Html | None:
    rows = []
    for stage in contents.stages:
        panels = []
        if stage.fitness:
            title = f"{stage.label}: {len(stage.fitness)} candidates"
            panels.append(panel(title, charts.search_progress(stage.fitness, stage.colour)))
        if "race" in stage.result:
            panels.append(panel(f"{stage.label}: the final race", tables.race(stage)))
        rows.append(grid(panels))
    return join(*rows) or None


def fronts(contents: Contents) -> Html | None:
    panels = []
    for stage in (stage for stage in contents.stages if stage.result.get("points")):
        panels.append(panel(stage.label, charts.pareto(stage.result, stage.colour)))
        panels.append(panel("Its points", tag("div.long", tables.front_points(stage.result))))
    return grid(panels)


def channel_bars(stage: Stage) -> Html:
    """A bar for each channel group, gathered by the model's top-level modules."""
    channels, parts = stage.channels(), []
    widest = max(width for _, width, _ in channels)
    for part, groups in groupby(channels, lambda group: group[0].partition(".")[0]):
        bars = [
            tag(
                "div",
                tag("div", style=f"height:{kept / width:.1%}"),
                style=f"height:{width / widest:.1%}",
                title=f"{name}: {kept} of {width}",
            )
            for name, width, kept in groups
        ]
        parts.append(tag("div", tag("div.bars", *bars), tag("small", part), style=f"flex:{len(bars)}"))
    total, kept = sum(width for _, width, _ in channels), sum(kept for *_, kept in channels)
    title = f"{stage.label}: {kept:,} of {total:,} channels. The tallest bar is {widest}."
    return panel(title, tag("div.channels", *parts, style=f"color:{stage.colour}"))


def channels(contents: Contents) -> Html | None:
    return join(*map(channel_bars, contents.pruned)) or None


def accuracy(outcomes: dict[Stage, list[Outcome]]) -> Html | None:
    if not outcomes:
        return None
    lines = [(stage.colour, *precision_recall(found)) for stage, found in outcomes.items()]
    panels = [
        panel("At IoU 0.5, all classes together", charts.precision_recall(lines), legend(list(outcomes)))
    ]
    if scored := [stage for stage in outcomes if "ap50_by_class" in stage.figures]:
        panels.append(panel("By size and class, on the whole split", tables.breakdown(scored)))
    return grid(panels)
