"""Processes in one torch.distributed group, which run a test's functions side by side."""

import datetime
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist

SLOW_IMPORTS = [
    *("ringattn.torch", "pytest", "diffusers.models.transformers"),
    *("transformers.models.qwen3.modeling_qwen3", "transformers.models.auto.modeling_auto"),
]


def _serve(rank, size, device, store, pipe):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False
        if torch.cuda.device_count() < size:  # NCCL then needs each rank to seem a host of its own.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
            os.environ.update(NCCL_IB_DISABLE="1")
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        f"file://{store}",
        datetime.timedelta(seconds=120),
        size,
        rank,
    )
    while job := pipe.recv():
        function, arguments = job
        try:
            torch.manual_seed(0)
            pipe.send((function(dist.group.WORLD, device, *arguments), None))
        except BaseException:
            pipe.send((None, f"On rank {rank}: {traceback.format_exc()}"))


class Ranks:
    def __init__(self, size, device, folder):
        # Ranks are forks of one process that has done the slow imports, unless CUDA forbids that.
        context = multiprocessing.get_context(
            "spawn" if torch.cuda.device_count() else "forkserver"
        )
        multiprocessing.set_forkserver_preload(SLOW_IMPORTS)
        self.device = device
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, device, folder / "store", theirs)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, function, *arguments, answering=None):
        """The results of `function(group, device, *arguments)`, on the ranks that will answer."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        try:
            answers = [pipe.recv() for pipe in self._pipes[:answering]]
        except BaseException:  # Late answers must not pass for the next test's.
            self.__exit__()
            raise
        failures = [failure for _, failure in answers if failure]
        assert not failures, "\n".join(failures)
        return [result for result, _ in answers]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
