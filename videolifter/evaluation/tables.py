"""Formats one scene's scores as a sentence, and a benchmark's as a table with published scores."""

from __future__ import annotations

import csv
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from videolifter.evaluation.datasets.published import (
    PUBLISHED_DATASETS,
    PublishedDataset,
    PublishedScores,
)

_COLUMNS = {
    "psnr": ("PSNR", ".2f"),
    "psnr_after_gains": ("with gains", ".2f"),
    "ssim": ("SSIM", ".3f"),
    "lpips": ("LPIPS", ".3f"),
    "ate": ("ATE", ".4f"),
    "ate_percent": ("ATE %", ".2f"),
    "rpe_translation": ("RPE", ".4f"),
    "rpe_degrees": ("RPE deg", ".3f"),
    "posed": ("posed", ".0%"),
    "seconds": ("seconds", ".0f"),
    "peak_memory_gb": ("peak GB", ".2f"),
}
_REFERENCE_UNIT_KEYS = ("ate", "rpe_translation")
"""Unless the protocol normalises them, these have each scene's own unit, and so no mean."""
_WIDTH_TOLERANCE = 0.01  # copies of a data set round their downscaled sizes differently


def format_protocol(report: Mapping[str, Any], capitalised: bool = False) -> str:
    name = report["protocol"].capitalize() if capitalised else report["protocol"]
    return f"{name} protocol" + " with reference poses" * bool(report.get("reference_poses"))


def format_scores(scores: Mapping[str, Any]) -> str:
    metrics = [
        f"{title} {scores[key]:{format_spec}}"
        for key, (title, format_spec) in _COLUMNS.items()
        if scores.get(key) is not None
    ]
    return f"{format_protocol(scores, capitalised=True)}: {', '.join(metrics)}."


def compute_mean_scores(scenes: Collection[Mapping[str, Any]]) -> dict[str, float]:
    """Return each metric's unweighted mean over the scenes that have it."""
    means = {}
    for key in _COLUMNS:
        values = [
            scores[key]
            for scores in scenes
            if scores.get(key) is not None
            and (scores["protocol"] == "published" or key not in _REFERENCE_UNIT_KEYS)
        ]
        if values:
            means[key] = fmean(values)
    return means


def write_tables(report: Mapping[str, Any], directory: Path) -> None:
    (directory / "table.md").write_text(format_table(report) + "\n", "utf-8", "backslashreplace")
    with (directory / "table.csv").open("w", -1, "utf-8", "backslashreplace", newline="") as file:
        writer = csv.DictWriter(
            file, ["scene", "protocol", *_COLUMNS, "reference_poses"], extrasaction="ignore"
        )
        writer.writeheader()
        for name, scores in report["scenes"].items():
            # A spreadsheet would evaluate such a name as a formula.
            writer.writerow(scores | {"scene": "'" * name.startswith(tuple("=+-@")) + name})


def format_table(report: Mapping[str, Any]) -> str:
    """Return a Markdown table with aligned columns, for terminals too."""
    scenes, published_dataset = report["scenes"], PUBLISHED_DATASETS.get(report["dataset"])
    dataset_title = published_dataset.title if published_dataset else "Sequences"
    title = f"{dataset_title}, {format_protocol(report)}"
    metric_keys = [
        key for key in _COLUMNS if any(scores.get(key) is not None for scores in scenes.values())
    ]
    rows = [["scene", *(_COLUMNS[key][0] for key in metric_keys)]]
    rows += [[name, *_format_cells(scores, metric_keys)] for name, scores in scenes.items()]
    rows.append([f"mean of {len(scenes)}", *_format_cells(report["mean"], metric_keys)])
    notes = [f"{name} failed: {reason}" for name, reason in report["failed"].items()]
    if report["failed"] and scenes:
        notes.append("There is no mean while a scene fails. Select the others with --scenes.")
    elif 0 < (reference_count := sum("ate" in scores for scores in scenes.values())) < len(scenes):
        notes.append(f"Mean pose errors are over the {reference_count} with a reference.")
    if published_dataset and report["protocol"] == published_dataset.protocol:
        notes += _add_published_column(rows, scenes, published_dataset)
        if published_dataset.protocol == "3dgs" and not report.get("reference_poses"):
            notes.append(
                "These poses are estimated, and each withheld pose is fitted to its frame. "
                "3DGS uses the data set's poses, as --reference-poses does."
            )
    table = [_format_markdown_table(rows)] * bool(scenes)
    note_list = ["\n".join(f"- {_escape_markdown(note)}" for note in notes)] * bool(notes)
    return "\n\n".join([f"{title}, preset {report['config']['preset']}", *table, *note_list])


def _add_published_column(
    rows: list[list[str]], scenes: Mapping[str, Any], published_dataset: PublishedDataset
) -> list[str]:
    """Append published scores to the `rows` of matching `scenes`. Return the table's footnotes."""
    mismatches = {
        name: mismatch
        for name, scores in scenes.items()
        if (mismatch := _describe_mismatch(name, scores, published_dataset))
    }
    notes = [f"{mismatch}, so they are not comparable." for mismatch in mismatches.values()]
    method, published_mean = next(iter(published_dataset.means.items()))
    rows[0].append(f"{method}: PSNR / SSIM / LPIPS" + " / ATE" * (published_mean.ate is not None))
    for row, name in zip(rows[1:], scenes, strict=False):
        row.append(
            _format_published_scores(published_dataset.scenes[name])
            if name in published_dataset.scenes and name not in mismatches
            else ""
        )
    mean_cell = ""
    if not mismatches and len(scenes) == len(published_dataset.frame_counts):
        mean_cell = _format_published_scores(published_mean)
    elif not mismatches and scenes and published_dataset.protocol == "3dgs":
        # Many papers report the seven scenes of Mip-NeRF 360's main archive.
        columns = zip(*(published_dataset.scenes[name][:3] for name in scenes), strict=True)
        mean_cell = _format_published_scores(PublishedScores(*map(fmean, columns)))
    rows[-1].append(mean_cell)
    means_text = "; ".join(
        f"{method} {_format_published_scores(metrics)}"
        for method, metrics in published_dataset.means.items()
    )
    return [
        *notes,
        f"Published means over all {len(published_dataset.frame_counts)} scenes: {means_text}.",
    ]


def _describe_mismatch(
    name: str, scores: Mapping[str, Any], published_dataset: PublishedDataset
) -> str | None:
    """Return how the scored frames of the scene `name` differ from the published ones, or None."""
    if scores["frames"] != (frame_count := published_dataset.frame_counts[name]):
        return f"{name} has {scores['frames']} frames and the paper's clip {frame_count}"
    if image_set := published_dataset.image_sets.get(name):
        width = scores["picture"][2]
        if abs(width / image_set.width - 1) > _WIDTH_TOLERANCE:
            return f"{name} is {width} pixels wide and the paper's images {image_set.width}"
    return None


def _format_published_scores(metrics: PublishedScores) -> str:
    if metrics.ate is None:
        return "{:.2f} / {:.3f} / {:.3f}".format(*metrics)
    return "{:.2f} / {:.2f} / {:.2f} / {:.3f}".format(*metrics)


def _format_cells(scores: Mapping[str, Any], metric_keys: list[str]) -> list[str]:
    return [
        "" if scores.get(key) is None else format(scores[key], _COLUMNS[key][1])
        for key in metric_keys
    ]


def _escape_markdown(text: str) -> str:
    """Escape Markdown syntax in `text`, such as a file name."""
    escaped_text = "".join("\\" * (character in "\\|<[*`") + character for character in text)
    return " ".join(escaped_text.split())


def _format_markdown_table(rows: list[list[str]]) -> str:
    rows = [[_escape_markdown(name), *cells] for name, *cells in rows]
    name_width, *cell_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * name_width, *("-" * (width - 1) + ":" for width in cell_widths)])
    return "\n".join(
        f"| {' | '.join([name.ljust(name_width), *map(str.rjust, cells, cell_widths)])} |"
        for name, *cells in rows
    )
