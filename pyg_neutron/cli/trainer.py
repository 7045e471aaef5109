"""The loop of `train`, as each rank runs it."""

from __future__ import annotations

import argparse
import math
import time
from functools import partial, reduce
from typing import Any

import torch
from tqdm import tqdm

from ..data.budgeting import budget_of
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..io.checkpoint import load_checkpoint, save_checkpoint
from ..nn.parallelize import parallelize
from . import folder
from .diagnosis import feature_warnings
from .inputs import check_resumed, record_inputs
from .memory import TOY_NODES, UNLIMITED, within_budget
from .models import MODEL, Network, flag
from .outputs import write_outputs
from .problem import Problem, check_labels, encoding_of_graph, open_graph
from .running import say

# A resumed run must have the same.
SETTINGS = (*MODEL, "lr", "weight_decay", "seed", "class_weights")
CHUNKS = 4
FEW = 0.1  # Up to this share of the nodes, their receptive field is worth taking.
FIELDS = 256  # Bytes for each node that a budget must have free for two fields.


class Trainer:
    def __init__(self, args: argparse.Namespace, group: Group) -> None:
        self.args, self.group = args, group
        with Agreement(group, "train") as agreement:
            for name in (*SETTINGS, "epochs", "eval_every", "save_every", "resume", "strategy"):
                agreement.require({flag(name): vars(args)[name]})
            for name in ("out", "predictions", "probabilities", "embeddings"):
                agreement.require({f"whether there is {flag(name)}": bool(vars(args)[name])})
        budget = None if args.memory_budget is None else UNLIMITED
        data = open_graph(args.graph, args.root, memory_budget=budget, device=args.device)
        check_labels(data)
        data = within_budget(data, args)
        encoding = encoding_of_graph(args.graph, args.root)
        problem_on = partial(
            Problem, task=args.task, class_weights=args.class_weights, encoding=encoding
        )
        self.problem = problem_on(data)
        inputs = record_inputs(data, self.problem, encoding)

        torch.manual_seed(args.seed)
        self.network = network = Network(args, data, self.problem.outputs)
        self.model, graph = network.module, network.describe(data)
        say(f"{args.graph}: {graph}. Task: {self.problem.task}. Ranks: {group.size}")
        for warning in () if network.table else feature_warnings(data.x, data.y, encoding):
            say(warning)
        if self.problem.is_in_doubt:
            say("Warning: -1 is learned as a value. If it means no label, convert the tables again")
        if self.problem.is_random:
            say("It has no split, so the labelled nodes are split 60/20/20 at random")

        plan = None
        if args.strategy != "tensor":
            from ..planning import make_plan

            # Chunks that followed the probe would round differently from run to run.
            chunks = CHUNKS if args.strategy in ("task", "hybrid") else None
            say(plan := make_plan(network.chain, data, strategy=args.strategy, num_chunks=chunks))
            data = plan.place(data)
            self.problem = problem_on(data)  # The labels' rows have moved.
        self.data = data
        self.training = self.evaluation = (data, self.problem)
        if network.table is None and (plan is None or plan.strategy == "tensor" or plan.streams):
            self._take_fields()
        parallelize(self.model, plan)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), args.lr, weight_decay=args.weight_decay
        )

        settings = {"the graph": graph, "the labels and splits": self.problem.fingerprint}
        settings |= {"--task": self.problem.task} | {flag(k): vars(args)[k] for k in SETTINGS}
        self.state: dict[str, Any] = {"settings": settings, "epoch": 0, "inputs": inputs}
        self.history: list[folder.Row] = []
        self.written = 0  # The rows of the history that the file of metrics has.
        if args.resume and folder.can_resume(args.out, settings, group):
            self._resume()
        elif args.resume:
            say(f"{args.out} has no checkpoint yet, so training starts")

    def _resume(self) -> None:
        saved = load_checkpoint(self.args.out / folder.CHECKPOINT, self.model, self.optimizer)
        self.history = saved.pop("history")
        check_resumed(self.args.out, saved.get("inputs"), self.state["inputs"])
        self.state |= saved
        with Agreement(self.group, "train"):
            if self.group.rank == 0 and (before := self.state["epoch"] - len(self.history)):
                self.history[:0] = folder.read_metrics(self.args.out, before)
        self._write_metrics()
        if "inputs" not in saved:  # `predict` needs them.
            self._save(is_last=True)
        say(f"Resumed after epoch {self.state['epoch']}")

    def _write_metrics(self) -> None:
        columns = ["epoch", "loss", "seconds", *self.problem.columns]
        rows = self.history[self.written :]
        with Agreement(self.group, "writing the metrics"):
            if self.group.rank == 0:
                folder.write_metrics(self.args.out, columns, rows, appends=self.written > 0)
        self.written = len(self.history)

    def _save(self, is_last: bool) -> None:
        """Only the last checkpoint has all rows, or each would take longer than the one before."""
        path = self.args.out / folder.CHECKPOINT
        rows = self.history if is_last else self.history[self.written :]
        save_checkpoint(path, self.model, self.optimizer, **self.state, history=rows)
        self._write_metrics()
        if self.group.rank == 0:
            folder.forget_earlier(self.args.out)

    def _take_fields(self) -> None:
        """With few labels, an epoch needs only what lies within the model's hops of them."""
        data, masks, budget = self.data, self.problem.masks, budget_of(self.data)
        share = int(masks["train"].sum()) / data.num_nodes
        if data.num_nodes < TOY_NODES or share > FEW:
            return
        if budget is not None and min(self.group.share(budget.free))[0] < FIELDS * data.num_nodes:
            return
        hops, labelled = self.args.layers, reduce(torch.logical_or, masks.values())
        self.training = self.problem.on_field(data, masks["train"], hops)
        if int(labelled.sum()) <= FEW * data.num_nodes:
            self.evaluation = self.problem.on_field(data, labelled, hops)
        say(
            f"Only {share:.1%} of the nodes are trained on, so each layer computes only the rows "
            "that reach them. The result is the same"
        )

    def fit(self) -> None:
        args, done = self.args, self.state["epoch"]
        hidden = self.group.rank > 0 or args.columns is None or done >= args.epochs
        with tqdm(
            total=args.epochs, initial=done, unit="epoch", ncols=args.columns, disable=hidden
        ) as bar:
            for epoch in range(done + 1, args.epochs + 1):
                row = self._epoch(epoch)
                bar.set_postfix_str(_text(self._brief(row)), refresh=False)
                bar.update()
                is_last = epoch == args.epochs
                if args.out and (is_last or epoch % args.save_every == 0):
                    self._save(is_last)
                if hidden and (is_last or epoch % max(1, args.epochs // 10) == 0):
                    say(f"Epoch {epoch}/{args.epochs}: {_text(self._brief(row))}")

    def _brief(self, row: folder.Row) -> folder.Row:
        """Of the further metrics, only those of the validation nodes."""
        shown = ("loss", self.problem.metrics[0])
        return {
            k: x
            for k, x in row.items()
            if k.partition("_")[2] in shown or k in shown or k.startswith("val_")
        }

    def _epoch(self, epoch: int) -> dict[str, float]:
        start, (data, problem), state = time.perf_counter(), self.evaluation, self.state
        row = {"epoch": epoch, "loss": self._step(), "seconds": time.perf_counter() - start}
        if not math.isfinite(row["loss"]):
            advice = "Lower --lr" if epoch > 1 else "The features or weights have NaN or infinity"
            raise ValueError(f"The loss is {row['loss']} in epoch {epoch}. {advice}")
        if epoch % self.args.eval_every == 0 or epoch == self.args.epochs:
            with torch.no_grad():
                self.model.eval()
                row |= problem.scores(self.network(data))
            key, best = f"val_{problem.judge}", state.get("best")
            unjudged = best is None or math.isnan(best.get(key, math.nan))
            if unjudged or problem.is_better(row[key], best[key]):  # type: ignore[index]
                weights = {name: x.clone() for name, x in self.model.state_dict().items()}
                state.update(best=row, best_model=weights)
        state["epoch"] = epoch
        self.history.append(row)
        return row

    def _step(self) -> float:
        self.optimizer.zero_grad()
        data, problem = self.training
        self.model.train()
        loss = problem.loss(self.network(data))
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def report(self) -> None:
        """Writes the outputs of the epoch that did best on the validation nodes."""
        if best := self.state.get("best"):
            self.model.load_state_dict(self.state["best_model"])
            say(f"Best epoch {best['epoch']}: {_text(best)}")
            for remark in self.problem.remarks(best):
                say(remark)
        write_outputs(self.args, self.network, self.data, self.problem.decoding)


def _text(row: dict[str, float]) -> str:
    return ", ".join(f"{k} {x:.4f}" for k, x in row.items() if k not in ("epoch", "seconds"))
