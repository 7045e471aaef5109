"""The plots of the benchmark page."""

import matplotlib.pyplot as plt

from cases import CSR, EDGE_INDEX, FLOOR, METIS, OURS, Case

COLOURS = {
    OURS: "#0072b2",
    "DGL": "#e69f00",
    CSR: "#d55e00",
    EDGE_INDEX: "#cc79a7",
    "tensor": "#0072b2",
    "rows": "#56b4e9",
    METIS: "#009e73",
    FLOOR: "#999999",
}


def bars(axis, groups, title, form):
    """`groups` maps each label to the values of some systems."""
    top, ticks = 0, {}
    for label, values in groups.items():
        for at, (system, value) in enumerate(values.items()):
            bar = axis.barh(top + at, value, 0.9, color=COLOURS[system], label=system)
            axis.bar_label(bar, fmt=form, padding=2, fontsize=8)
        ticks[top + (len(values) - 1) / 2], top = label, top + len(values) + 1
    axis.set(yticks=list(ticks), yticklabels=ticks.values(), ylim=(top - 1, -1), title=title)
    axis.margins(x=0.12)


def peers(found, results):
    groups = {}
    for case, r in results.items():
        plain = Case(case.model, case.shape, case.system, threads=found["machine"]["cores"])
        if case == plain and case.shape != "Cora-like":
            groups.setdefault(f"{case.model}\n{case.shape}", {})[case.system] = r
    groups = {label: each for label, each in groups.items() if OURS in each and len(each) > 1}
    figure, axes = plt.subplots(1, 2, figsize=(9, 7), sharey=True, layout="constrained")
    for axis, key, name in zip(axes, ("epoch", "added"), ("Epoch", "Memory added"), strict=True):
        ratios = {
            label: {
                system: getattr(r, key) / getattr(each[OURS], key) for system, r in each.items()
            }
            for label, each in groups.items()
        }
        bars(axis, ratios, f"{name}, as a multiple of ours", "%.1f")
    return figure


def ranks(found, results):
    groups = {}
    for case, r in results.items():
        alone = results.get(Case("GCN", case.shape))
        is_plain = case == Case("GCN", case.shape, ranks=2, strategy=case.strategy)
        if alone and is_plain and case.strategy in COLOURS:
            groups.setdefault(case.shape, {})[case.strategy] = alone.epoch / r.epoch
    figure, axis = plt.subplots(figsize=(7, 4), layout="constrained")
    bars(axis, groups, "Speed of 2 ranks, as a multiple of 1 rank's", "%.2f")
    return figure


def counts(found, results):
    counted = [] if isinstance(found.get("counts", ""), str) else found["counts"]
    shapes = list(dict.fromkeys(c["shape"] for c in counted))
    figure = plt.figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots(2, max(1, len(shapes)), sharex=True, squeeze=False)
    for (work, sent), shape in zip(axes.T, shapes, strict=False):
        own = [c for c in counted if c["shape"] == shape]
        sizes = [str(c["ranks"]) for c in own]
        for system, key in (("tensor", "hidden"), (METIS, "metis")):
            style = {"marker": "o", "color": COLOURS[system], "label": system}
            work.plot(
                sizes,
                [max(c[key]["work"]) / sum(c[key]["work"]) * c["ranks"] for c in own],
                **style,
            )
            sent.plot(sizes, [max(c[key]["sent"]) / 2**20 for c in own], **style)
        work.sharey(axes[0, 0])
        work.set(title=shape, ylabel="Largest work over the mean")
        sent.set(xlabel="Ranks", ylabel="Most sent by a rank, MiB", ylim=0)
    return figure


def draw(found, results, folder):
    folder.mkdir(exist_ok=True)
    plt.switch_backend("agg")
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "font.size": 9})
    for plot in (peers, ranks, counts):
        figure = plot(found, results)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        if legend := dict(zip(labels, handles, strict=True)):
            figure.legend(
                legend.values(), legend, loc="outside lower center", ncols=5, frameon=False
            )
            figure.savefig(
                folder / f"benchmark-{plot.__name__}.png", dpi=110, metadata={"Software": None}
            )
