import itertools
import random
import resource

import pytest

from meshipu.cost import room
from meshipu.cost.room import Kernel


def peak_in(order):
    """The most that is held as a kernel ends, if each tensor goes after its last use."""
    return max(
        sum(
            count
            for maker in order[: position + 1]
            for y, count in maker.allocates.items()
            if maker is kernel or any(y in later.inputs for later in order[position + 1 :])
        )
        for position, kernel in enumerate(order)
    )


@pytest.mark.parametrize("seed", range(20))
def test_no_order_of_kernels_holds_less_than_the_bound(seed):
    rng = random.Random(seed)
    kernels = [
        Kernel(rng.sample(range(i), min(i, rng.randrange(3))), [i], {i: rng.randrange(1, 100)})
        for i in range(6)
    ]
    peaks = [
        peak_in(order)
        for order in itertools.permutations(kernels)
        if all(order.index(kernels[x]) < order.index(k) for k in kernels for x in k.inputs)
    ]
    assert max(k.allocates[k.outputs[0]] for k in kernels) <= room.least_held(kernels) <= min(peaks)


def test_the_bound_counts_all_that_a_backward_pass_needs():
    forward = [Kernel([i - 1], [i], {i: 100 + i}) for i in range(11)]
    backward = [Kernel([i - 1, 21 - i], [i], {i: 1}) for i in range(11, 22)]
    assert room.least_held(forward + backward) == sum(range(100, 111))


@pytest.mark.parametrize(
    ("files", "address_space", "expected"),
    [
        ({}, None, "9.0 GB on this machine"),
        ({"proc/meminfo": "SwapTotal: 1000000 kB"}, None, "10.0 GB on this machine, swap included"),
        ({}, 7 * 10**9, "7.0 GB under `ulimit -v`"),
        (
            {
                "proc/self/cgroup": "0::/jobs/7",
                "sys/fs/cgroup/jobs/7/memory.max": "max",
                "sys/fs/cgroup/jobs/memory.max": "2000000000",
            },
            7 * 10**9,
            "2.0 GB in this container or job",
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/outside\n2:cpu:/",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000000000",
            },
            None,
            "3.0 GB in this container or job",
        ),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, files, address_space, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(room, "_ROOT", tmp_path)
    monkeypatch.setattr(room, "machine_memory", lambda: 9 * 10**9)
    monkeypatch.setattr(resource, "getrlimit", lambda _: [address_space or resource.RLIM_INFINITY])
    assert str(room.of_process()) == expected
