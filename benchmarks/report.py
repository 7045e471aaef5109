"""Turns a suite's trials into a table, and puts that between the markers of the page.

A trial gives each rank's dict: `seconds`, `added` bytes, and perhaps the seconds of the `first`
epoch, a `loss` and a `note`. Or it gives a whole `table`.
"""

import re
from statistics import median

from harness import CORES, MIB, table


def section(suite, jobs, trials):
    """`trials` has a list for each job."""
    whole, rows, losses = [], [], {}
    has_first = any("first" in x[0][0] for x in trials if not isinstance(x[0], str))
    for job, found in zip(jobs, trials, strict=True):
        if errors := [ranks for ranks in found if isinstance(ranks, str)]:
            rows.append([*job.cells, f"failed: {errors[0]}"])
        elif "table" in found[0][0]:
            whole.append(found[0][0]["table"])
        else:
            rows.append(_row(job, found, has_first))
            if job.same:
                losses.setdefault(job.same, []).append(found[0][0]["loss"])
    head = f"{suite.head} | Seconds | Range{' | First, s' * has_first} | Memory added, MiB"
    parts = [*whole, *([table(head, rows)] if rows else [])]
    if gaps := [max(each) / min(each) - 1 for each in losses.values() if len(each) > 1]:
        verdict = f"differ by at most {max(gaps):.0e} of their value" if max(gaps) else "are equal"
        parts.append(f"From the same weights and without dropout, the losses {verdict}.\n")
    return "\n".join(parts)


def _row(job, trials, has_first):
    """The median and the range over the trials, and the memory of the largest rank."""
    first, seconds = trials[0][0], [ranks[0]["seconds"] for ranks in trials]
    times = [f"{median(seconds):.3g}", f"{min(seconds):.3g} to {max(seconds):.3g}"]
    if has_first:
        times.append(f"{median(x[0]['first'] for x in trials):.3g}" if "first" in first else "")
    memory = f"{median(max(x['added'] for x in ranks) for ranks in trials) / MIB:,.0f}"
    if job.ranks > CORES:  # They take turns on the cores, so only their memory means anything.
        times = [""] * len(times)
        memory += (
            f"; {median(sum(x['added'] for x in ranks) for ranks in trials) / MIB:,.0f} in all"
        )
    return [*job.cells[:-1], job.cells[-1] + first.get("note", ""), *times, memory]


def write_page(path, sections):
    page = path.read_text()
    for name, text in sections.items():
        marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
        page = marked.sub(lambda _, text=text: f"\n{text}\n", page, count=1)
    path.write_text(page)
