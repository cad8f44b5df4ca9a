"""Runs a call on one device or on a process group, and keeps the plans of recent shapes."""

import atexit
import contextlib
import dataclasses
import logging
import sys
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from .._errors import InvalidInputError
from . import _block_mask
from ._call import Call
from ._job import Job, Part, join
from ._library import Plan, Rank
from ._peers import Peers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Tensors(NamedTuple):
    """With rows that the library can read."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None
    block_mask: torch.Tensor | None  # Flat bytes: on the CPU if the plan holds them, else by q.


_MOST_PLANS = 128
_log = logging.getLogger("ringattn.torch")


@dataclasses.dataclass
class _Entry:
    rank: Rank
    plan: Plan
    seen_rows: slice | torch.Tensor | None  # Of k and v, under a key mask.
    holds_block_mask: bool
    captured: bool = False  # A CUDA graph may replay it at any time.


def _seen_rows(call: Call, device: torch.device) -> slice | torch.Tensor | None:
    if call.key_mask is None:
        return None
    rows = np.flatnonzero(np.frombuffer(call.key_mask, bool))
    first = int(rows[0]) if len(rows) else 0
    if len(rows) == 0 or rows[-1] - first + 1 == len(rows):
        return slice(first, first + len(rows))
    return torch.from_numpy(rows).to(device)


def _select(x: torch.Tensor, rows: slice | torch.Tensor) -> torch.Tensor:
    x = x.flatten(0, 1)
    return x[rows] if isinstance(rows, slice) else x.index_select(0, rows)


def _current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The library leaves its GPU current, and this undoes that."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)  # type: ignore[no-any-return]
    return contextlib.nullcontext()


class Ring:
    """A ring of one: this process's own devices."""

    def __init__(self) -> None:
        self.ranks: dict[torch.device, Rank] = {}
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, call: Call, tensors: Tensors) -> None:
        with self._lock, _current(tensors.q.device):
            self._launch(self._find(call, tensors), tensors)

    def _find(self, call: Call, tensors: Tensors) -> _Entry:
        key, device = call.message.header, tensors.q.device
        if on_cpu := device.type == "cpu":  # A CPU's plan has a fixed number of threads.
            key += b"%d" % torch.get_num_threads()
        entry = self._recall(key)
        if entry is None:
            rank = self.ranks.get(device)
            if rank is None or (on_cpu and rank.threads != torch.get_num_threads()):
                self.ranks[device] = Rank(device)
            entry = self._prepare(call, tensors, [call.queries], [call.keys])
            self._remember(key, entry)
        return entry

    def _recall(self, key: bytes) -> _Entry | None:
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
        return entry

    def _prepare(
        self, call: Call, tensors: Tensors, queries: list[Part], keys: list[Part]
    ) -> _Entry:
        rank, layout = self.ranks[tensors.q.device], call.options.layout
        job = Job(
            call.shape,
            call.options,
            join(queries, layout, "cu_seqlens_q"),
            join(keys, layout, "cu_seqlens_k"),
        )
        seen_rows = _seen_rows(call, rank.device)
        kept = None
        if (mask := call.options.block_mask) is not None:
            _block_mask.check(mask, job)
            kept = None if mask.digest is None else tensors.block_mask
        plan = rank.prepare(job, kept)
        _log.debug(
            "%d queries of %d heads on %d ranks: %s, with a workspace of %d bytes",
            *(sum(job.queries.lengths), job.shape.heads, len(queries)),
            *(plan.strategy, plan.workspace_bytes),
        )
        if plan.sage_obstacle:
            warnings.warn(
                f"sage is set, but attention is exact: {plan.sage_obstacle}", stacklevel=1
            )
        return _Entry(rank, plan, seen_rows, kept is not None)

    def _remember(self, key: bytes, entry: _Entry) -> None:
        """Dropping a plan waits for its GPU, so the older half goes at once."""
        self._entries[key] = entry
        spare = [key for key, entry in self._entries.items() if not entry.captured]
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if len(spare) > _MOST_PLANS and not capturing:
            self._drop(spare[: _MOST_PLANS // 2])

    def _drop(self, keys: Sequence[bytes]) -> None:
        entries = [self._entries.pop(key) for key in keys]
        for device in {entry.rank.device for entry in entries if entry.rank.device.type == "cuda"}:
            torch.cuda.synchronize(device)
        for entry in entries:
            with _current(entry.rank.device):
                entry.plan.release()

    def _launch(self, entry: _Entry, tensors: Tensors) -> None:
        q, k, v, out, lse, block_mask = tensors
        if entry.holds_block_mask:
            block_mask = None
        if entry.seen_rows is not None:
            k, v = _select(k, entry.seen_rows), _select(v, entry.seen_rows)
        workspace = stream = None
        if entry.plan.workspace_bytes > 0:
            workspace = q.new_empty(entry.plan.workspace_bytes, dtype=torch.uint8)
        if q.is_cuda:
            stream = torch._C._cuda_getCurrentRawStream(q.device.index)
            entry.captured = entry.captured or torch.cuda.is_current_stream_capturing()
        entry.plan.run((q, k, v, out, lse, block_mask, workspace), stream)


class GroupRing(Ring):
    """The ranks of a process group. All of them keep and drop the same plans."""

    def __init__(self, group: "ProcessGroup") -> None:
        super().__init__()
        self.peers = Peers(group)
        self.ranks[self.peers.host.device] = self.peers.host
        self._measured: set[torch.device] = set()

    def run(self, call: Call, tensors: Tensors) -> None:
        with self._lock, _current(tensors.q.device):
            entry = self._find(call, tensors)
            with self.peers.all_or_nothing():
                self._launch(entry, tensors)

    def _check_gpu(self, device: torch.device) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise InvalidInputError("a CUDA graph cannot capture attention over a group")
        if device not in self.ranks and len(self.ranks) > 1:
            raise InvalidInputError(
                f"q is on {device}, but this rank has joined the group on {list(self.ranks)[1]}"
            )
        if device in self.ranks:
            with self.peers.all_or_nothing():
                self.ranks[device].check()

    def _find(self, call: Call, tensors: Tensors) -> _Entry:
        device = tensors.q.device
        if device.type == "cuda":
            self._check_gpu(device)
        headers = self.peers.headers(call.message)
        entry = self._recall(headers)
        if entry is not None:
            return entry
        parts = self.peers.bodies(call.message, headers)
        if device not in self.ranks:
            self.ranks[device] = self.peers.connect(device)
        if call.options.strategy == "auto" and device not in self._measured:
            with self.peers.all_or_nothing():
                self.ranks[device].measure_rates()
            self._measured.add(device)
        with contextlib.ExitStack() as undo:
            with self.peers.together("planning"):
                queries, keys = ([Part(*own[side]) for own in parts] for side in (0, 1))
                entry = self._prepare(call, tensors, queries, keys)
                undo.callback(entry.plan.release)
                # A trial, so that a shape that is too large fails while all can still recover.
                torch.empty(entry.plan.workspace_bytes, dtype=torch.uint8, device=device)
            undo.pop_all()
        self._remember(headers, entry)
        return entry

    def close(self) -> None:
        """A healthy ring delivers what it has sent. Any other must not wait for its peers."""
        healthy = self.peers.failure is None and not hasattr(sys, "last_value")
        self.peers.failure = "it has been closed"
        if not healthy:
            for rank in self.ranks.values():
                rank.abort()
            return
        with self._lock, contextlib.suppress(RuntimeError):  # The GPU may have failed.
            self._drop(list(self._entries))
            for device, rank in self.ranks.items():
                with _current(device):
                    rank.close()


alone = Ring()
_rings: "weakref.WeakKeyDictionary[ProcessGroup, GroupRing]" = weakref.WeakKeyDictionary()


def ring_of(group: "ProcessGroup") -> GroupRing:
    """Collective, the first time."""
    ring = _rings.get(group)
    if ring is None:
        ring = _rings[group] = GroupRing(group)
        # Closing may wait for the peers, which need not drop the group at the same moment.
        closer = threading.Thread(target=ring.close, name="ringattn-close")
        weakref.finalize(group, closer.start).atexit = False
    return ring


@atexit.register
def _close_all() -> None:
    for ring in list(_rings.values()):
        ring.close()
