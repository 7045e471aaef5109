"""Each rank's GPU and the backend. What torch reports of GPUs is made up, and gloo carries all."""

import pytest

from scripts import run
from support import needs_stand_in

HELPERS = """
import socket
from pyg_neutron.distributed.group import rank_device

def gpu(index):
    return torch.device("cuda", index)

def as_srun():
    os.environ["SLURM_PROCID"] = os.environ.pop("RANK")
    os.environ["SLURM_STEP_NUM_TASKS"] = os.environ.pop("WORLD_SIZE")

def assert_joined(index, backend="cpu:gloo,cuda:nccl"):
    data = pn.FeatureSlicedData.from_data(communities(40))
    assert len(data.x.local()) == 40 // size
    assert (torch.cuda.current_device(), dist.get_backend_config()) == (index, backend)
"""


@pytest.mark.parametrize(
    ("before", "index"),
    [
        ("gpus.put(rank)", "rank"),
        ("gpus.put(1 - rank)", "1 - rank"),
        ("torch.cuda.set_device(2 + rank)", "2 + rank"),
        ("pass", "rank"),
    ],
)
def test_ranks_keep_their_gpus_in_the_user_s_own_group_of_nccl(tmp_path, before, index):
    script = f"""
        gpus = device.pretend_gpus("abcd")
        dist.init_process_group("nccl")
        {before}
        own, ranks = gpu({index}), Group.join()
        assert ranks.message_device == rank_device(own, ranks) == own
        assert torch.cuda.current_device() == own.index
    """
    run(tmp_path, script, HELPERS).assert_passed()


def test_only_a_tensor_on_the_default_gpu_moves(tmp_path):
    script = """
        device.pretend_gpus("abcd").put(0)
        os.environ["LOCAL_RANK"] = str(rank)
        assert_joined(rank)
        assert rank_device(gpu(0), Group.join()) == gpu(rank)
        assert rank_device(gpu(2 + rank), Group.join()) == gpu(2 + rank)
        assert torch.cuda.current_device() == 2 + rank
    """
    run(tmp_path, script, HELPERS).assert_passed()


@pytest.mark.parametrize(
    ("before", "index"),
    [
        ("as_srun(); device.pretend_gpus('ab')", "rank // 2"),
        ("device.pretend_gpus('ab')", "rank // 2"),
        ("as_srun(); device.pretend_gpus([rank])", "0"),
        ("device.pretend_gpus('abc'); torch.cuda.set_device(2 - rank // 2)", "2 - rank // 2"),
    ],
    ids=["Slurm alone", "no LOCAL_RANK", "one visible GPU", "the user's choice"],
)
def test_one_task_for_each_gpu_of_two_hosts_is_one_job_over_nccl(tmp_path, before, index):
    script = f"""
        socket.gethostname = lambda: f"host{{rank % 2}}"
        {before}
        assert_joined({index})
        found = [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        assert found == [rank, rank // 2, 2] and Group.join().spans_hosts
    """
    run(tmp_path, script, HELPERS, 4).assert_passed()


@needs_stand_in
def test_ranks_that_share_a_gpu_say_once_that_they_use_gloo(tmp_path):
    script = """
        device.pretend_gpus("a")
        assert_joined(0, "cpu:gloo,cuda:gloo")
        print("So far on the CPU", file=sys.stderr)
        x = torch.ones(1, device=device.install())
        assert Group.join().all_reduce(Group.join().all_reduce(x)).item() == 4
    """
    outcome = run(tmp_path, script, HELPERS)
    outcome.assert_passed()
    for log in outcome.logs:
        assert log.startswith("So far") and log.count("ranks 0 and 1 share GPU a") == 1, log


@pytest.mark.parametrize(
    "before", ["device.pretend_gpus('a')", "device.pretend_gpus('ab'); torch.cuda.set_device(1)"]
)
def test_two_ranks_on_one_gpu_are_refused_under_nccl(tmp_path, before):
    script = f"""
        {before}
        dist.init_process_group("nccl")
        pn.FeatureSlicedData.from_data(communities(40))
    """
    texts = "ranks 0 and 1 share GPU", "--nproc-per-node", "CUDA_VISIBLE_DEVICES", "set_device"
    run(tmp_path, script, HELPERS).assert_all_say(*texts)


def test_nccl_does_not_follow_a_rank_to_another_gpu(tmp_path):
    script = """
        device.pretend_gpus("abcd")
        dist.init_process_group("nccl")
        assert Group.join().message_device == gpu(rank)
        rank_device(gpu(2 + rank), Group.join())
        Group.join().share(0)
    """
    run(tmp_path, script, HELPERS).assert_all_say(
        "NCCL cannot follow it", "Call torch.cuda.set_device("
    )


def test_cpu_ranks_run_where_the_driver_is_too_old(tmp_path):
    script = """
        def refuse(index):
            raise RuntimeError("The NVIDIA driver on your system is too old")

        device.pretend_gpus("ab")
        torch.cuda.set_device = refuse
        assert_joined(0, "cpu:gloo,cuda:gloo")
    """
    assert run(tmp_path, script, HELPERS) == ([0, 0], ["", ""])


@needs_stand_in
def test_a_gpu_s_pipeline_has_one_order_whatever_has_arrived(tmp_path):
    script = """
        from unittest import mock
        from torch_geometric.nn import GCNConv
        from pyg_neutron import kernels
        from pyg_neutron.distributed.group import Trade
        from pyg_neutron.engine.transport import Outbox

        place, whole, events = device.install(), communities(200), []
        model = pn.DecoupledSequential(GCNConv(32, 4))
        expected = model(whole.x, whole.edge_index)
        rates = {"dense": 1e10, "memory": 1e10, "exchange": 1e9}
        plan = pn.make_plan(model, whole, strategy="task", num_chunks=4, hardware=rates)
        data, model = plan.place(whole).to(place), pn.parallelize(model.to(place), plan)
        product, send = kernels.product, Outbox.send

        def counted(matrix):
            multiply = product(matrix)
            return lambda *args: (events.append("x"), multiply(*args))

        kernels.product = counted
        Outbox.send = lambda *args: (events.append(">"), send(*args))
        for has_arrived in (False, True):
            events.clear()
            with mock.patch.object(Trade, "is_completed", lambda trade: has_arrived):
                out = model(data.x, data.edge_index)
            torch.testing.assert_close(out.full().cpu(), expected)
            assert "".join(events) == ("xxxx>" if rank == 1 else ">") * 4, events
    """
    run(tmp_path, script).assert_passed()
