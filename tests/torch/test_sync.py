"""SyncBatchNorm in three real processes on loopback, against one process with the whole batch."""

import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fastnorm.torch
from fastnorm.torch import SyncBatchNorm
from tests.torch.cases import assert_agree, channels_last, randomized

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")

RANKS = 3
STEPS = 2


@dataclass(frozen=True)
class Training:
    """A model, its batches, and how many of their samples each rank has."""

    samples: tuple
    masked: bool = False
    activation: str | None = None
    momentum: float | None = 0.1
    affine: bool = True
    layout: object = torch.clone
    penalty: bool = False
    compiled: bool = False
    recomputed: bool = False
    own_class: bool = False

    def batch(self, step, place):
        torch.manual_seed(step)
        x = torch.randn(sum(self.samples), 4, 2, 5, dtype=torch.float64)
        mask = torch.rand(len(x), 1, 2, 5) < 0.7
        mask[: self.samples[0]] = False  # The first rank has samples, but no values.
        return self.layout(x).to(place), mask.to(place)

    def run(self, model, part, scale, place):
        """Train on `part` of each batch. DistributedDataParallel averages, which `scale` undoes."""
        optimizer, record = torch.optim.SGD(model.parameters(), lr=0.01), []
        for step in range(STEPS):
            x, mask = (tensor[part] for tensor in self.batch(step, place))
            with fastnorm.torch.recompute() if self.recomputed else nullcontext():
                y = model(x.requires_grad_(), mask if self.masked else None)
                loss = y.sin().sum()
            if self.penalty:
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            optimizer.zero_grad()
            (scale * loss).backward()
            optimizer.step()
            record += [y.detach(), x.grad / scale]
        return record


class WithTanh(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4)
        self.act = nn.Tanh()

    def forward(self, x):
        return self.act(super().forward(x))


class Model(nn.Module):
    def __init__(self, training):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.randn(4, 1, 1))
        options = {name: getattr(training, name) for name in ("activation", "momentum", "affine")}
        self.norm = randomized(
            WithTanh() if training.own_class else fastnorm.torch.BatchNorm2d(4, **options)
        )
        self.double()

    def forward(self, x, mask):
        return self.norm((x * self.scale).tanh(), *([] if mask is None else [mask]))


TRAININGS = {
    "unequal": Training((5, 1, 2)),
    "empty rank": Training((3, 0, 2), momentum=None),
    "empty first rank": Training((0, 0, 2), affine=False),
    "all empty": Training((0, 0, 0)),
    "masks": Training((2, 3, 1), masked=True),
    "everything": Training((2, 0, 3), masked=True, activation="silu", layout=channels_last),
    "gradient penalty": Training((2, 0, 3), masked=True, penalty=True),
    "compiled": Training((2, 0, 6), compiled=True),
    "recomputed": Training((2, 0, 3), masked=True, recomputed=True),
    "own class": Training((2, 1, 3), own_class=True),
}


def train_in_parallel(training, rank, place):
    model = SyncBatchNorm.convert_sync_batchnorm(Model(training)).to(place)
    if training.compiled:
        model.compile(fullgraph=True, backend="aot_eager")
    # Without the broadcast, each rank must arrive at the running statistics by itself.
    wrapped = DistributedDataParallel(model, broadcast_buffers=False)
    start = sum(training.samples[:rank])
    record = training.run(wrapped, slice(start, start + training.samples[rank]), RANKS, place)
    return record, model.state_dict()


def collectives(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recorded:
        result = action()
    return result, Counter(e.name for e in recorded.events() if e.name.startswith("c10d::")).total()


def count_collectives(place):
    layer, x = SyncBatchNorm(4).to(place), torch.randn(3, 4, 5, device=place, requires_grad=True)
    with fastnorm.torch.recompute():
        y, forward = collectives(lambda: layer(x, x > 0).sin())
    _, backward = collectives(y.sum().backward)
    _, evaluation = collectives(lambda: layer.eval()(x).sum().backward())
    return forward, backward, evaluation


def far_from_zero(rank):
    torch.manual_seed(rank)
    return 1e6 + rank + torch.randn(rank + 2, 4, 5)


def normalize_in_pairs(rank, place):
    """The first two ranks share statistics, and the third is alone."""
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2])][rank // 2]
    layer = SyncBatchNorm(4, process_group=group).to(place)
    return layer(far_from_zero(rank).to(place)).detach().cpu()


def work(rank, folder, place):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    options = {"rank": rank, "world_size": RANKS, "timeout": timedelta(seconds=180)}
    dist.init_process_group("gloo", store=store, **options)
    results = {name: train_in_parallel(case, rank, place) for name, case in TRAININGS.items()}
    results["collectives"] = count_collectives(place)
    results["pairs"] = normalize_in_pairs(rank, place)
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def run(request, tmp_path_factory):
    """The device, and what each rank found on it."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(work, (folder, request.param), RANKS)
    return request.param, [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("name", TRAININGS)
def test_ranks_train_as_one_process_does(name, run):
    place, ranks = run
    model = Model(TRAININGS[name]).to(place)
    expected = TRAININGS[name].run(model, slice(None), 1, place)
    records, states = zip(*(results[name] for results in ranks), strict=True)
    assert_agree([torch.cat(parts) for parts in zip(*records, strict=True)], expected)
    for state in states:
        assert_agree(state, model.state_dict())
        assert_close(state, states[0], rtol=0, atol=0)


def test_one_collective_forward_one_backward_and_none_in_evaluation(run):
    assert [results["collectives"] for results in run[1]] == [(1, 1, 0)] * RANKS


@pytest.mark.parametrize("members", [[0, 1], [2]])
def test_a_process_group_shares_accurate_statistics_far_from_zero(members, run):
    x = torch.cat([far_from_zero(rank) for rank in members]).double()
    expected = nn.functional.batch_norm(x - 1e6, None, None, training=True)
    y = torch.cat([run[1][rank]["pairs"] for rank in members])
    assert_close(y.double(), expected, rtol=1e-6, atol=1e-6)
