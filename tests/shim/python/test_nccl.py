"""The vote's NCCL group, against a stand-in."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import gradwatch
from gradwatch._torch.model import devices
from harness import eventually, nccl
from harness.models import Model, batch, loss_of
from harness.oracle import total_norm
from harness.ranks import Ranks, run_ranks


def vote(**options):
    """The norm of one step, and the true one."""
    model = Model()
    with gradwatch.Watch(model, **options) as watch:
        loss_of(model, batch(0)).backward()
        return float(watch.step().grad_norm), total_norm(p.grad for p in model.parameters())


def placed(rank, backend, gpus, members):
    nccl.install(backend, gpus[rank])
    group = dist.new_group(members)
    norms = vote(group=group) if rank in members else None
    dist.barrier()
    return norms, nccl.made


@pytest.mark.parametrize("backend", [nccl.Eager, nccl.Lazy])
@pytest.mark.parametrize(
    ("gpus", "members"),
    [([0, 1, 2], [1, 2]), ([2, 3], [0, 1]), ([0, 0, 1], [0, 1, 2])],
    ids=["a subgroup", "a partly used node", "cyclic placement"],
)
def test_each_rank_votes_on_its_own_gpu_in_a_named_group(daemon, backend, gpus, members):
    results = run_ranks(placed, len(gpus), backend, gpus, members)
    names = set()
    for rank in members:
        (norm, true), (made,) = results[rank]
        assert norm == pytest.approx(true, rel=1e-6)
        assert made["gpu"] == (gpus[rank] if backend is nccl.Eager else None)
        assert made["ranks"] == members and made["sums"] > 0
        names.add(made["name"])
    (name,) = names
    assert name.startswith("gradwatch")


def one_raises(rank):
    nccl.install(nccl.Eager, rank)
    try:
        with gradwatch.Watch(Model()) as watch:
            watch.step()
            if rank == 1:
                raise ValueError("a bad batch")
            time.sleep(200)
    finally:
        watch = None
        gc.collect()


def test_a_rank_that_raises_leaves_without_its_peers(daemon):
    with Ranks(one_raises, 2) as ranks:
        eventually(lambda: ranks.processes[1].exitcode is not None, 60)
        assert "ValueError: a bad batch" in ranks.log(1)
        assert ranks.processes[0].is_alive()


def in_turn(rank):
    nccl.install(nccl.Eager, rank)
    norms = [vote(), vote()]
    counts = [len(nccl.made)]
    with gradwatch.Watch(Model()):
        norms.append(vote())
    return norms, [*counts, len(nccl.made)]


def test_a_later_watch_takes_over_the_communicator_of_a_closed_one(daemon):
    for norms, counts in run_ranks(in_turn, 2):
        assert all(norm == pytest.approx(true, rel=1e-6) for norm, true in norms)
        assert counts == [1, 2]


def left_in_mid_vote(rank):
    nccl.install(nccl.Eager, rank)
    with gradwatch.Watch(Model()) as watch:
        if rank == 0:
            watch._session.group.start_sum(torch.zeros(3))
    return vote(), len(nccl.made)


def test_a_communicator_whose_ranks_are_out_of_step_is_not_used_again(daemon):
    for (norm, true), count in run_ranks(left_in_mid_vote, 2):
        assert (norm, count) == (pytest.approx(true, rel=1e-6), 2)


def without_nccl(rank, backend):
    nccl.install(backend, rank)
    return vote()


@pytest.mark.parametrize("backend", [nccl.Broken, nccl.BrokenOnOne])
def test_where_nccl_cannot_connect_the_vote_uses_gloo(daemon, backend):
    with Ranks(without_nccl, 2, backend) as ranks:
        for rank, (norm, true) in enumerate(ranks.results(60)):
            assert norm == pytest.approx(true, rel=1e-6)
            (line,) = ranks.messages(rank)
            assert "uses Gloo" in line
        assert "unhandled system error" in line


def switched_off(rank):
    nccl.install(nccl.Eager, rank)
    return vote(), nccl.made


def test_the_off_switch_makes_no_communicator(monkeypatch):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")
    with Ranks(switched_off, 2) as ranks:
        for (norm, true), made in ranks.results():
            assert (norm, made) == (pytest.approx(true, rel=1e-6), [])


def aborting(rank):
    nccl.install(nccl.Eager, rank)
    dist.distributed_c10d._abort_process_group = lambda group=None: None
    with gradwatch.Watch(Model()):
        dist.distributed_c10d._abort_process_group(dist.new_group())
        alone = "aborted" in nccl.made[0]
        dist.distributed_c10d._abort_process_group()
    return alone, "aborted" in nccl.made[0]


def test_a_job_that_aborts_all_its_groups_aborts_the_votes_too(daemon):
    assert run_ranks(aborting, 2) == [(False, True)] * 2


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this PyTorch has no NCCL")
def test_the_real_backend_takes_what_the_stand_in_takes():
    options = dist.ProcessGroupNCCL.Options()
    assert all(hasattr(options, name) for name in nccl.Lazy.Options.__slots__)
    assert hasattr(options.config, "max_ctas")
    if torch.__version__ >= (2, 16):
        assert "device_id" in dist.ProcessGroupNCCL.__init__.__doc__


def homes_of_offloaded(rank):
    mesh = init_device_mesh("cpu", (1,))
    sharded = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    torch.cuda.is_initialized, torch.cuda.current_device = lambda: True, lambda: 3
    return [str(devices.home_of([sharded], job_has_nccl)) for job_has_nccl in (True, False)]


def test_parameters_offloaded_in_an_nccl_job_leave_the_watch_on_the_gpu():
    assert run_ranks(homes_of_offloaded, 1) == [["cuda:3", "cpu"]]
