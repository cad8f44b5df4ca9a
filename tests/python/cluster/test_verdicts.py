"""How `ringattn doctor --server` judges measurements, on clusters that are described here."""

import dataclasses
import itertools

import pytest

from ringattn import Rank, Status
from ringattn._doctor.verdicts import Link, Run, Survey, judge


def cluster(hosts, per_host, transport="peer-copy", near=380.0, device="cuda:0"):
    """A healthy one, with rates that vary by some percent."""
    count = hosts * per_host
    ranks = [
        Rank(
            rank=rank,
            host=f"node{rank // per_host}",
            pid=1,
            device=device,
            device_name="",
            kernels=[],
            memory_budget_bytes=0,
            memory_used_bytes=0,
            device_uuid="" if device == "cpu" else f"GPU-{rank}",
        )
        for rank in range(count)
    ]
    idle = {"model": "", "version": "", "queued_jobs": 0, "running_jobs": 0, "epoch": ""}
    status = Status(ready=True, ranks=ranks, expected_ranks=count, transport=transport, **idle)
    links = [
        Link(a, b, transport, near - a)
        if a // per_host == b // per_host
        else Link(a, b, "nccl", 45)
        for a, b in itertools.permutations(range(count), 2)
    ]
    runs = [Run(1, "ring", 80, 78, 3e-4), Run(count, "ulysses", 14, 11, 3e-4)]
    return Survey(status, links, {rank: 25 + rank / 8 for rank in range(count)}, runs)


def faults(survey):
    return {check.name: check.detail for check in judge(survey) if not check.ok}


def change_links(survey, chosen, **changes):
    survey.links = [dataclasses.replace(x, **changes) if chosen(x) else x for x in survey.links]


def test_healthy_clusters_pass():
    pcie = cluster(1, 8, "nccl", near=24)
    change_links(pcie, lambda link: link.source // 4 != link.target // 4, gb_per_s=10)
    for survey in (cluster(1, 8), pcie, cluster(2, 8), cluster(1, 1)):
        assert faults(survey) == {}
    names = ["ranks", "distinct GPUs", "links", "link speed", "rank speed", "ring", "ulysses"]
    assert [check.name for check in judge(pcie)] == [*names, "scaling"]


@pytest.mark.parametrize(("device", "fine", "slow"), [("cuda:0", 30, 35), ("cpu", 45, 55)])
def test_a_slow_rank_is_named(device, fine, slow):
    survey = cluster(2, 4, device=device)
    survey.rank_ms |= {2: fine, 5: slow}
    [(name, detail)] = faults(survey).items()
    assert name == "rank speed"
    assert detail.startswith(f"rank 5 on node1 takes {slow / 25} times as long as the fastest. ")


def test_a_rank_whose_host_stalls_is_named():
    survey = cluster(2, 4)
    survey.stall_ms = {0: 0.1, 2: 12, 5: 51}
    [(name, detail)] = faults(survey).items()
    assert name == "rank speed"
    assert detail.startswith("rank 5 on node1 leaves its GPU waiting for 51 ms at a time. ")


def test_a_slow_link_is_named_even_if_it_beats_the_network():
    survey = cluster(2, 8)
    change_links(survey, lambda link: (link.source, link.target) == (3, 4), gb_per_s=50)
    [(name, detail)] = faults(survey).items()
    assert name == "link speed"
    assert detail.startswith("the peer-copy link from rank 3 to rank 4 moves 50 GB/s, where")
    assert ";" not in detail


def test_one_slow_host_of_three_does_not_set_the_standard():
    survey = cluster(3, 1)
    change_links(survey, lambda link: 2 in (link.source, link.target), gb_per_s=1.2)
    assert faults(survey)["link speed"].count("moves 1.2 GB/s, where its like move 45") == 4


def test_lost_data_and_failed_jobs_fail_their_checks():
    survey = cluster(1, 8)
    change_links(survey, lambda link: True, intact=False)
    survey.failures["hybrid"] = ["the output of rank 1 is wrong"]
    found = faults(survey)
    assert list(found) == ["links", "hybrid"]
    assert found["links"].startswith("the peer-copy link from rank 0 to rank 1 lost or changed")
    assert "and 40 more. " in found["links"]


def test_ranks_may_share_a_gpu_only_by_design():
    survey = cluster(1, 3)
    ranks = [dataclasses.replace(rank, device_uuid="GPU-0") for rank in survey.status.ranks]
    survey.status = dataclasses.replace(survey.status, ranks=ranks)
    survey.runs.append(Run(3, "ring", 90, 30, 3e-4))
    assert faults(survey)["distinct GPUs"].startswith("ranks 0, 1, 2 share GPU-0. ")
    warning = "On ranks 0-2, the host has more ranks than GPUs."
    survey.status = dataclasses.replace(survey.status, warnings=[warning])
    assert faults(survey) == {}


def test_a_ring_far_behind_its_prediction_fails_on_gpus_alone():
    for device, expected in [("cuda:0", ["scaling"]), ("cpu", [])]:
        survey = cluster(1, 8, device=device)
        survey.runs += [Run(8, "ring", 30, 10, 3e-4), Run(4, "ring", 900, None, 3e-4)]
        assert list(faults(survey)) == expected


def test_missing_ranks_are_named():
    status = dataclasses.replace(cluster(1, 2).status, expected_ranks=4)
    assert faults(Survey(status))["ranks"].startswith("the service lacks ranks 2, 3. ")
