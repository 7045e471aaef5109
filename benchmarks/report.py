"""Turns the results into tables, and puts those between the markers of the page."""

import re
import statistics
from typing import NamedTuple

from cases import CSR, EDGE_INDEX, FLOOR, METIS, OURS, SUITES, Case

MIB = 2**20


class Result(NamedTuple):
    epochs: list[float]
    first: float
    added: float
    graph: int | None
    loss: float
    chosen: str | None  # The strategy, under `auto`.

    @property
    def epoch(self):
        return statistics.median(self.epochs)


def summarised(trials):
    """For each case a `Result`, or its error."""
    runs, found = {}, {}
    for trial in trials:
        runs.setdefault(Case(**trial["case"]), []).append(trial["ranks"])
    for case, each in runs.items():
        found[case] = next((ranks for ranks in each if isinstance(ranks, str)), None) or Result(
            [seconds for ranks in each for seconds in ranks[0]["epochs"]],
            statistics.median(ranks[0]["first"] for ranks in each),
            statistics.median(max(rank["added"] for rank in ranks) for ranks in each),
            each[0][0]["graph"],
            each[0][0]["loss"],
            each[0][0]["chosen"],
        )
    return found


def table(head, rows):
    rows = [head.split(" | "), ["---"] * (head.count("|") + 1), *rows]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows) if rows[2:] else ""


def cases_table(results, cases, machine):
    rows, devices = [], len(machine.get("gpus", ())) or machine["cores"]
    several = any(case.ranks > 1 for case in cases)
    for case in filter(results.__contains__, cases):
        row = [case.model, case.shape, f"{case.dropout:g}", case.label, *[case.ranks] * several]
        if isinstance(r := results[case], str):
            rows.append([*row, f"failed: {r}", *[""] * (3 + several)])
            continue
        row[3] += f" ({r.chosen})" * bool(r.chosen)
        times = [f"{r.epoch:.3g}", f"{min(r.epochs):.3g} to {max(r.epochs):.3g}", f"{r.first:.3g}"]
        times = times if case.ranks <= devices else ["more ranks than cores", "", ""]
        sizes = [f"{size / MIB:,.0f}" if size else "" for size in (r.added, r.graph)[: 1 + several]]
        rows.append([*row, *times, *sizes])
    head = f"Model | Shape | Dropout | System{' | Ranks' * several} | Epoch, s | Spread"
    return table(f"{head} | First epoch, s | Memory added, MiB{' | Graph, MiB' * several}", rows)


def targets(results, cores):
    """Each is the fastest of some cases, divided by one of ours."""

    def against(model, shape, *systems):
        ours = Case(model, shape, threads=cores)
        return ours, [ours._replace(system=system) for system in systems]

    def of_ranks(shape, strategy):
        return Case("GCN", shape, ranks=2, strategy=strategy), [Case("GCN", shape)]

    pyg, scaled = (CSR, EDGE_INDEX), ("reddit-like", "products-like", "arxiv-like", "communities")
    goals = [
        ("GCN against PyG at its best", 6, *against("GCN", "products-like", *pyg)),
        ("GCN against PyG at its best", 4, *against("GCN", "reddit-like", *pyg)),
        *(("GCN against DGL", 2, *against("GCN", shape, "DGL")) for shape in scaled),
        ("GCN against the dense floor", 1 / 1.3, *against("GCN", "reddit-like", FLOOR)),
        ("GATv2 against PyG", 8, *against("GATv2", "arxiv-like", EDGE_INDEX)),
        ("GCN against the faster peer", 3, *against("GCN", "full Reddit", CSR, "DGL")),
        ("2 ranks against 1", 1.8, *of_ranks("reddit-like", "tensor")),
        ("2 ranks against 1, `auto`", 1.6, *of_ranks("products-like", "auto")),
        ("2 ranks against 1, partitioned", 1.7, *of_ranks("communities", METIS)),
        *((f"{m} against PyG", 1, *against(m, "Cora-like", *pyg)) for m in ("GCN", "GATv2")),
        ("First epoch against PyG", 1, *against("GCN", "products-like", *pyg)),
    ]
    rows = []
    for name, goal, ours, others in goals:
        key = "first" if name.startswith("First") else "epoch"
        times = {c: getattr(r, key) for c, r in results.items() if isinstance(r, Result)}
        if ours in times and (theirs := [times[case] for case in others if case in times]):
            gain = min(theirs) / times[ours]
            verdict = "met" if gain >= goal else "**missed**"
            rows.append([name, ours.shape, f"{goal:.2g}", f"{gain:.2f}", verdict])
    return table("Comparison | Shape | Goal | Measured | Verdict", rows)


def exactness(results):
    """The systems that start from PyG's initial values, and draw no dropout masks."""
    losses = {}
    for case, r in results.items():
        alike = case.system in (OURS, CSR, EDGE_INDEX) and not (case.dropout or case.autocast)
        if alike and isinstance(r, Result):
            losses.setdefault((case.model, case.shape, case.depth, case.aggr), []).append(r.loss)
    worst = max((max(each) / min(each) - 1 for each in losses.values()), default=0)
    verdict = f"differ by at most {worst:.0e} of their value" if worst else "are equal in float32"
    return f"Their losses after one step {verdict}.\n"


def imbalance(work):
    return max(work) / statistics.mean(work)


def counts_table(counts):
    rows = [
        [
            c["shape"],
            c["ranks"],
            *(f"{imbalance(c[key]['work']):.2f}" for key in ("hidden", "classes", "metis")),
            *(f"{max(c[key]['sent']) / MIB:,.1f}" for key in ("hidden", "metis")),
            f"{c['partitioning']:.0f}",
        ]
        for c in counts
    ]
    head = "Shape | Ranks | Work, hidden width | Work, classes | Work, METIS"
    return table(f"{head} | Sent, MiB | Sent with METIS, MiB | Partitioning, s", rows)


def bandwidth_table(found):
    rows = [
        [r["what"], f"{r['seconds'] * 1e3:.0f}", f"{r['bytes'] / r['seconds'] / 1e9:.1f}"]
        for r in found
    ]
    return table("Work | ms | GB/s", rows)


def link_table(found):
    task, step = found["task"], found["step"]
    hidden = (task["serial"] - task["overlap"]) / (task["serial"] - task["free"])
    names = {
        "free": "No limit, `overlap=False`",
        "one chunk": "`num_chunks=1`",
        "serial": "`overlap=False`",
        "overlap": "The default",
        "bfloat16": "`exchange_dtype=torch.bfloat16`",
    }
    rows = [[f"P task. {names[key]}", f"{seconds:.3g}"] for key, seconds in task.items()]
    rows += [[f"Training step, 4-layer {name}", f"{seconds:.3g}"] for name, seconds in step.items()]
    sent, rate = found["sent"] / MIB, found["rate"] * 8e-9
    return (
        f"On {found['shape']}, each rank sends {sent:.0f} MiB in a P task of {found['width']} "
        f"columns, here at {rate:.2f} Gbit/s.\nOverlap hides **{hidden:.0%}** of the exchange, and "
        f"makes the task {task['serial'] / task['overlap']:.2f} times as fast. Decoupling makes\n"
        f"the step {step['GCN'] / step['decoupled GCN']:.2f} times as fast.\n\n"
    ) + table("Work | s", rows)


def sections(found, results):
    machine = found["machine"]
    parts = {"machine": "; ".join(f"{key}: {value}" for key, value in machine.items()) + ".\n"}
    parts |= {"targets": targets(results, machine["cores"]), "exactness": exactness(results)}
    left = dict(results)
    for name, suite in SUITES.items():
        cases = list(suite(machine["cores"]))
        parts[name] = cases_table(results, cases, machine)
        left = {case: r for case, r in left.items() if case not in cases}
    parts["others"] = cases_table(left, list(left), machine)
    for name, text in (
        ("counts", counts_table),
        ("bandwidth", bandwidth_table),
        ("link", link_table),
    ):
        if name in found:
            failed = isinstance(found[name], str)
            parts[name] = f"Not measured: {found[name]}.\n" if failed else text(found[name])
    return {name: text for name, text in parts.items() if text}


def write(found, output, docs=None):
    """Writes `results.md` and, given the folder of the `docs`, their page and its plots."""
    parts = sections(found, results := summarised(found["trials"]))
    text = "\n".join(f"## {name}\n\n{part}" for name, part in parts.items())
    (output / "results.md").write_text(text)
    if docs is not None:
        import plots

        page = (docs / "benchmarks.md").read_text()
        for name, part in parts.items():
            marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
            page = marked.sub(lambda _, part=part: f"\n{part}\n", page, count=1)
        (docs / "benchmarks.md").write_text(page)
        measured = {case: r for case, r in results.items() if isinstance(r, Result)}
        plots.draw(found, measured, docs / "images")
    return text
