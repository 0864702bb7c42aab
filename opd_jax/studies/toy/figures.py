"""Draws the figures. A bare `Figure`, unlike pyplot, needs no display and picks no backend."""

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from opd_jax.studies.toy.bias import Errors
from opd_jax.studies.toy.report import Summary
from opd_jax.studies.toy.settings import STARTS, TARGETS, TASKS, Settings
from opd_jax.studies.toy.study import POSITION_EDGES, Results

_CURVE_POINTS = 50
_VARIANCE = "Variance of the output layer's gradient"


def variance_curves(results: Results, settings: Settings) -> Figure:
    figure = Figure(figsize=(1 + 4 * len(settings.seeds), 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(settings.seeds), sharey=True, squeeze=False)
    iterations = np.arange(settings.iterations)
    windows = np.array_split(iterations, min(_CURVE_POINTS, settings.iterations))
    centres = [window.mean() for window in windows]
    for panel, seed, variances_GI in zip(
        panels, settings.seeds, results.variances_SGI, strict=True
    ):
        for gamma, variances_I in zip(settings.gammas, variances_GI, strict=True):
            medians = [np.median(variances_I[window]) for window in windows]
            panel.semilogy(centres, medians, label=rf"$\gamma$ = {gamma:g}")
        panel.set(title=f"Seed {seed}", xlabel="Iteration")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(f"{_VARIANCE}\n(median of {len(windows[0])} iterations)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def heat_maps(results: Results, settings: Settings) -> Figure:
    titles = ["Teachers", *(rf"$\gamma$ = {gamma:g}" for gamma in settings.gammas)]
    rows, columns = len(settings.seeds), len(titles)
    figure = Figure(figsize=(1.5 + 2.2 * columns, 1 + 2.2 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    visits = [results.teachers_SK.visits_TX[:, None], results.students_SGK.visits_TX]
    visits_SPTX = np.concatenate(visits, axis=1).mean(axis=2)
    step_edges = np.arange(settings.horizon + 1) + 0.5
    scale = PowerNorm(0.5, vmin=0, vmax=0.25)  # The root keeps thinly spread walks visible.
    for (row, column), panel in np.ndenumerate(panels):
        mesh = panel.pcolormesh(step_edges, POSITION_EDGES, visits_SPTX[row, column].T, norm=scale)
        panel.plot([0, 0], STARTS, "o", color="C1", label="Start", clip_on=False)
        panel.plot([settings.horizon + 1] * 2, TARGETS, "<", color="C3", label="Target")
        panel.set(title=titles[column], xlabel="Step")
        panel.set_ylabel(f"Seed {settings.seeds[row]}\nPosition")
        panel.label_outer()
        if row:
            panel.set_title("")
    figure.colorbar(mesh, ax=panels, label="Share of walks, both tasks", extend="max", shrink=0.7)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def horizon_growth(summary: Summary, settings: Settings) -> Figure:
    figure = Figure(figsize=(6.5, 5), layout="constrained")
    panel = figure.subplots()
    horizons_H = np.array(settings.horizons)
    for index, fit in enumerate(summary["growth"]):
        colour, name = f"C{index}", rf"$\gamma$ = {fit['gamma']:g}"
        typical_H = np.median(fit["variance"], axis=0)
        label = f"{name}: measured, slope {np.median(fit['slope']):.2f}"
        panel.loglog(horizons_H, fit["variance"].T, ".", color=colour, alpha=0.5)
        panel.loglog(horizons_H, typical_H, color=colour, label=label)
        # A bound gives a slope and no height, so its line starts where the measured one does.
        bound_H = typical_H[0] * (horizons_H / horizons_H[0]) ** fit["bound"]
        label = f"{name}: slope of the worst case, $O(T^{fit['bound']})$"
        panel.loglog(horizons_H, bound_H, "--", color=colour, label=label)
    panel.set(title="The untrained student (dots: seeds)", xlabel="Horizon T", ylabel=_VARIANCE)
    panel.set_xticks(horizons_H, [str(horizon) for horizon in horizons_H])
    panel.minorticks_off()
    panel.grid(alpha=0.3)
    panel.legend()
    return figure


def bias_and_noise(errors_SKG: Errors, settings: Settings) -> Figure:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    labels = (
        ("Bias", "Distance from the mean at $\\gamma$ = 1,\nover that mean's length"),
        ("Bias in direction alone", "Angle to the mean at $\\gamma$ = 1, in degrees"),
        (f"Noise of {settings.batch} walks", "Standard deviation, over\nthe mean's own length"),
    )
    for panel, values_SKG, (title, meaning) in zip(
        figure.subplots(1, 3), errors_SKG, labels, strict=True
    ):
        for task, name in enumerate(TASKS):
            values_SG, colour = values_SKG[:, task], f"C{task}"
            panel.plot(settings.gammas, values_SG.T, ".", color=colour)
            panel.plot(settings.gammas, np.median(values_SG, axis=0), color=colour, label=name)
        panel.set(title=title, xlabel=r"$\gamma$", ylabel=meaning, ylim=(0, None))
        panel.grid(alpha=0.3)
    panel.legend(title="Task")
    return figure
