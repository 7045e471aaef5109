"""Scripts that go wrong on one rank, with no launcher to stop the others."""

import pytest

from scripts import run
from support import needs_stand_in

READY = """
from pyg_neutron.distributed import group
from torch_geometric.nn import GCNConv
del os.environ["MASTER_PORT"]
os.environ["TORCHELASTIC_RUN_ID"] = "test"
group.start(dist.FileStore(f"{folder}/store", size))
data = pn.FeatureSlicedData.from_data(communities(30))
conv = pn.parallelize(GCNConv(32, 2))
"""
# As under NCCL, nothing tells a rank that waits for its GPU, and leaving waits for all ranks.
ON_GPUS = """
device.pretend_gpus([rank])
names = {**vars(dist.distributed_c10d), "time": time}
exec("def destroy_process_group(): time.sleep(600)", names)
dist.destroy_process_group = names["destroy_process_group"]
ranks = Group.join()

def wait_for_the_gpu():
    time.sleep(600)
"""


@pytest.mark.parametrize("step", ["conv(data.x, data.edge_index)", "dist.barrier()"])
def test_the_others_name_the_rank_that_raised(tmp_path, step):
    statuses, logs = run(tmp_path, f"assert rank != 1, 'on purpose'\n{step}", READY, 3)
    assert statuses == [1, 1, 1] and "Traceback" in logs[1]
    for log in logs[::2]:
        assert log.endswith("Rank 1 failed with AssertionError: on purpose\n"), log


def test_a_killed_rank_stops_the_others(tmp_path):
    script = """
        for step in range(1000):
            out = conv(data.x, data.edge_index)
            if step == 1 and rank == 2:
                os.kill(os.getpid(), 9)
            out.sum().backward()
    """
    statuses, logs = run(tmp_path, script, READY, 3)
    assert statuses == [1, 1, -9]
    assert all("Another rank has gone without a word" in log for log in logs[:2]), logs


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ("None", "has ended while rank 0 waits for it"),
        ("dist.barrier()", "at script.py:1; rank 1 waits in torch.distributed.barrier at script"),
    ],
)
def test_an_evaluation_on_one_rank_is_explained(tmp_path, others, message):
    statuses, logs = run(tmp_path, f"data.x.mean().item() if rank == 0 else {others}", READY, 3)
    assert statuses[0] == 1 and message in logs[0] and "only the printing" in logs[0], logs


def test_ranks_end_when_their_torchrun_has_gone(tmp_path):
    script = "dist.barrier(); os.getppid = lambda: -1; time.sleep(600)"
    run(tmp_path, script, READY).assert_all_say("torchrun has gone")


def test_ranks_that_run_other_layers_all_say_so(tmp_path):
    script = "pn.propagate(data.x[:, : 2 + (rank == 2)], data.edge_index)"
    run(tmp_path, script, READY, 3).assert_all_say("the ranks differ in")


def test_a_slow_rank_that_prints_is_waited_for(tmp_path):
    script = """
        out = conv(data.x, data.edge_index)
        if rank == 0:
            print(out, data, conv, file=sys.stderr)
            while not any("waited" in open(f"{folder}/{r}.log").read() for r in (1, 2)):
                time.sleep(0.05)
        out.sum().backward()
    """
    statuses, logs = run(tmp_path, script, READY, 3)
    assert statuses == [0, 0, 0] and "for ranks [0]" in logs[1] + logs[2], logs


@pytest.mark.parametrize("culprit", [0, 1])  # Rank 0 takes the store with it.
def test_a_failure_stops_a_rank_that_waits_for_its_gpu(tmp_path, culprit):
    script = f"assert rank != {culprit}, 'on purpose'\nwait_for_the_gpu()"
    outcome = run(tmp_path, script, ON_GPUS)
    outcome.assert_all_say("AssertionError: on purpose")
    assert f"stops. Rank {culprit} failed" in outcome.logs[1 - culprit]


@needs_stand_in
@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group()"])
def test_a_rank_that_ends_stops_one_whose_gpu_waits_for_it(tmp_path, ending):
    script = f"""
        x = torch.ones(3, device=device.install())
        ranks.all_reduce(x)
        if rank == 1:
            ranks.trade(x.clone(), x, [2, 1], [2, 1])
            wait_for_the_gpu()
        {ending}
    """
    run(tmp_path, script, ON_GPUS).assert_all_say("rank 0 has ended while rank 1 waits for it")


@needs_stand_in
def test_a_rank_may_work_on_after_the_others_have_ended(tmp_path):
    script = """
        pn.FeatureSlicedData.from_data(communities(30), device=device.install()).x.sum().item()
        while rank == 1 and failures.watch().notes()[0].state != "ended":
            time.sleep(0.01)
        time.sleep(rank * 2 * failures.GRACE * failures.POLL)
    """
    run(tmp_path, script, "device.pretend_gpus([rank])").assert_passed()


def test_what_joining_adds_to_the_process(tmp_path):
    script = """
        import threading
        from torch.nn.modules import module

        def added():
            tables = [x for name, x in vars(module).items() if name.startswith("_global_")]
            return sum(len(x) for x in tables if isinstance(x, dict)), threading.active_count()

        hooks, threads = added()
        del os.environ["RANK"]
        pn.parallelize(torch.nn.Linear(1, 1))
        assert added() == (hooks, threads)
        dist.init_process_group("gloo", rank=rank)
        shown = sys.excepthook
        pn.FeatureSlicedData.from_data(communities(30))
        assert added() == (hooks, threads + 1)
        pn.parallelize(torch.nn.Linear(1, 1)), pn.parallelize(torch.nn.Linear(1, 1))
        assert added() == (hooks + 2, threads + 1) and sys.excepthook is shown
    """
    run(tmp_path, script).assert_passed()
