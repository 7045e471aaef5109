"""The loop of `train`, as each rank runs it."""

from __future__ import annotations

import argparse
import math
import time
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from tqdm import tqdm

from ..data.budgeting import budget_of
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..io.checkpoint import load_checkpoint, save_checkpoint
from ..nn.decoupled import DecoupledSequential
from ..nn.embedding import NodeEmbedding
from ..nn.parallelize import parallelize
from ..tensor import NodeTensor
from . import folder
from .memory import TOY_NODES, UNLIMITED, within_budget
from .models import build_model
from .problem import Problem, open_graph

MODEL = ("model", "layers", "hidden", "heads", "dropout", "decoupled")
SETTINGS = (*MODEL, "lr", "weight_decay", "seed")  # A resumed run must have the same.
FEW = 0.1  # Up to this share of the nodes, their receptive field is worth taking.
FIELDS = 256  # Bytes for each node that a budget must have free for two fields.


class Trainer:
    def __init__(self, args: argparse.Namespace, group: Group) -> None:
        self.args, self.group = args, group
        with Agreement(group, "train") as agreement:
            for name in (*SETTINGS, "epochs", "eval_every", "save_every", "resume", "strategy"):
                agreement.require({_flag(name): vars(args)[name]})
            for name in ("out", "predictions", "embeddings"):
                agreement.require({f"whether there is {_flag(name)}": bool(vars(args)[name])})
        budget = None if args.memory_budget is None else UNLIMITED
        data = open_graph(args.graph, args.root, memory_budget=budget, device=args.device)
        data = within_budget(data, args)
        self.problem, learns_features = Problem(data, args.task), "x" not in data
        if not learns_features and (not isinstance(data.x, NodeTensor) or data.x.dim() != 2):
            raise ValueError("The features 'x' must be a dense matrix with a row for each node")

        torch.manual_seed(args.seed)
        width = args.hidden if learns_features else data.x.size(1)
        self.chain = build_model(args, width, self.problem.outputs)
        self.table = NodeEmbedding(len(data.y), width) if learns_features else None
        self.model: Module = ModuleList([self.chain, self.table]) if self.table else self.chain
        self.model.to(args.device)
        data.x = self.table().detach() if self.table else data.x.float()
        if args.model == "gcn" and "edge_weight" in data:
            data.edge_weight = data.edge_weight.float()
        elif "edge_weight" in data:
            del data.edge_weight
        graph = f"{data.num_nodes:,} nodes, {data.edge_index.size(1):,} edges"
        graph += f", {width} {'learned ' * learns_features}features"
        self.say(f"{args.graph}: {graph}. Task: {self.problem.task}. Ranks: {group.size}")
        if self.problem.is_random:
            self.say("It has no split, so the labelled nodes are split 60/20/20 at random")

        plan = None
        if args.strategy != "tensor":
            from ..planning import make_plan

            self.say(plan := make_plan(self.chain, data, strategy=args.strategy))
            data = plan.place(data)
            self.problem = Problem(data, args.task)  # The labels' rows have moved.
        self.data = data
        self.training = self.evaluation = (data, self.problem)
        if self.table is None and (plan is None or plan.strategy == "tensor" or plan.streams):
            self._take_fields()
        parallelize(self.model, plan)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), args.lr, weight_decay=args.weight_decay
        )

        settings = {"the graph": graph, "the labels and splits": self.problem.fingerprint}
        settings |= {"--task": self.problem.task} | {_flag(k): vars(args)[k] for k in SETTINGS}
        self.state: dict[str, Any] = {"settings": settings, "epoch": 0, "history": []}
        if args.resume and folder.can_resume(args.out, settings, group):
            self.state = load_checkpoint(args.out / folder.CHECKPOINT, self.model, self.optimizer)
            folder.write_metrics(args.out, self.state["history"], group)
            self.say(f"Resumed after epoch {self.state['epoch']}")
        elif args.resume:
            self.say(f"{args.out} has no checkpoint yet, so training starts")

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
        self.say(
            f"Only {share:.1%} of the nodes are trained on, so each layer computes only the rows "
            "that reach them. The result is the same"
        )

    def say(self, text: object) -> None:
        if self.group.rank == 0:
            print(text, flush=True)

    def forward(self, chain: Module, data: Any) -> Tensor:
        return chain(self.table() if self.table else data.x, data.edge_index, data.edge_weight)

    def fit(self) -> None:
        args, done = self.args, self.state["epoch"]
        hidden = self.group.rank > 0 or args.columns is None or done >= args.epochs
        with tqdm(
            total=args.epochs, initial=done, unit="epoch", ncols=args.columns, disable=hidden
        ) as bar:
            for epoch in range(done + 1, args.epochs + 1):
                row = self._epoch(epoch)
                bar.set_postfix_str(_text(row), refresh=False)
                bar.update()
                is_last = epoch == args.epochs
                if args.out and (is_last or epoch % args.save_every == 0):
                    path = args.out / folder.CHECKPOINT
                    save_checkpoint(path, self.model, self.optimizer, **self.state)
                    folder.write_metrics(args.out, self.state["history"], self.group)
                if hidden and (is_last or epoch % max(1, args.epochs // 10) == 0):
                    self.say(f"Epoch {epoch}/{args.epochs}: {_text(row)}")

    def _epoch(self, epoch: int) -> dict[str, float]:
        start, (data, problem), state = time.perf_counter(), self.evaluation, self.state
        row = {"epoch": epoch, "loss": self._step(), "seconds": time.perf_counter() - start}
        if not math.isfinite(row["loss"]):
            advice = "Lower --lr" if epoch > 1 else "The features or weights have NaN or infinity"
            raise ValueError(f"The loss is {row['loss']} in epoch {epoch}. {advice}")
        if epoch % self.args.eval_every == 0 or epoch == self.args.epochs:
            with torch.no_grad():
                out = self.forward(self.chain.eval(), data)
            row |= {f"{name}_{problem.metric}": problem.score(out, name) for name in problem.masks}
            key, best = f"val_{problem.metric}", state.get("best")
            unjudged = best is None or math.isnan(best.get(key, math.nan))
            if unjudged or problem.is_better(row[key], best[key]):  # type: ignore[index]
                weights = {name: x.clone() for name, x in self.model.state_dict().items()}
                state.update(best=row, best_model=weights)
        state["epoch"] = epoch
        state["history"].append(row)
        return row

    def _step(self) -> float:
        self.optimizer.zero_grad()
        data, problem = self.training
        loss = problem.loss(self.forward(self.chain.train(), data))
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def report(self) -> None:
        """Writes the outputs of the epoch that did best on the validation nodes."""
        if best := self.state.get("best"):
            self.model.load_state_dict(self.state["best_model"])
            self.say(f"Best epoch {best['epoch']}: {_text(best)}")
        if path := self.args.predictions:
            out = self.forward(self.chain.eval(), self.data)
            self.data.write_table(path, **self.problem.predictions(out))
            self.say(f"Wrote {path}")
        if path := self.args.embeddings:  # Without the last activation, dropout and layer.
            hidden = DecoupledSequential(*list(self.chain.children())[:-3], reorder=False)
            self.data.write_table(path, embedding=self.forward(hidden.eval(), self.data))
            self.say(f"Wrote {path}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _text(row: dict[str, float]) -> str:
    return ", ".join(f"{k} {x:.4f}" for k, x in row.items() if k not in ("epoch", "seconds"))
