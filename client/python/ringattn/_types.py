"""What calls take and return. Names are spelt as on the command line."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Device = Literal["auto", "cpu", "cuda"]
DType = Literal["f32", "f16", "bf16"]
Kernel = Literal["auto", "hopper", "cudnn", "portable", "unfused", "cpu"]
Quantize = Literal["fp8"]
Pooling = Literal[
    "auto", "cls", "mean", "last", "none", "max", "weighted_mean", "sqrt_mean", "logits", "scores"
]
Priority = Literal["low", "normal", "high"]
Route = Literal["auto", "coordinator", "direct", "shared-memory"]
Sage = Literal["auto"] | tuple[int, int, int]
Strategy = Literal["auto", "ring", "ulysses", "hybrid"]
Transport = Literal["auto", "nccl", "peer-copy", "gloo"]

Stage = Literal["read", "upload", "compute", "download"]
OnProgress = Callable[[Stage, int, int], None]
OnRows = Callable[[int, "NDArray[np.float32]"], None]


@dataclass(frozen=True)
class Pair:
    """Two texts that a model reads as one input, such as a query and a document."""

    first: str
    second: str


Input = str | Pair | Sequence[int]
"""A text, a pair of texts, or token ids that are used as they are."""
Spans = Sequence[tuple[int, int]]
"""Each is (begin, end), as in a slice of its input: characters of a text, or else tokens."""


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How to run a job. The service chooses whatever is left unset."""

    cp_size: int | None = None
    """Use exactly this many ranks."""
    strategy: Strategy = "auto"
    kernel: Kernel = "auto"
    """The first kernel to try."""
    sage: Sage | None = None
    """Attend in 8 bits: "auto", or how many tokens of Q, K and V share a scale. See docs/sage.md.

    Where that cannot run, the report's `precision` is "exact", and a note says why.
    """
    priority: Priority = "normal"
    """While calls wait for each other, each step up gets four times as much of the ranks' time."""


class Item(NamedTuple):
    """One input on its way to the tokenizer."""

    label: str
    """What errors call it."""
    content: Input
    spans: Spans | None = None
    id: int | str | None = None
    """What an output file calls it."""


class _TextOptions(TypedDict, total=False):
    prompt: str | None
    """Goes before each text. By default the checkpoint's default prompt, if it has one."""
    prompt_name: str | None
    """Use this one of the checkpoint's prompts."""
    truncate: bool
    """Cut an input at the model's limit, and do not refuse it."""
    labels: Sequence[str] | None
    """What errors call the inputs."""
    execution: Execution | None
    timeout: float | None
    on_progress: OnProgress


class EncodeOptions(_TextOptions, total=False):
    """The keyword arguments of `encode`."""

    pooling: Pooling | Literal["logprobs"]
    """By default "auto", the checkpoint's own. Under "none", rows are tokens' hidden states.

    Under "scores" and "logits", a row has a classifier's value for each of its labels. `score`
    asks for "logprobs".
    """
    layers: Sequence[int] | None
    """Read these hidden states in place of the last: 0 is the embeddings, and -1 the last.

    A row then has their results side by side, and the result's `layers` has each by itself.
    """
    dimensions: int | None
    """Keep this many leading values of each vector, before any normalisation."""
    spans: Sequence[Spans | None] | None
    """For each input, the parts to pool: it gives one vector for each, in place of its own."""
    prefix: str | Sequence[int] | None
    """A text or token ids that each input follows. Results cover the input's own tokens alone.

    The model must be causal. The service computes the prefix once, and keeps it for later calls.
    """
    return_tokens: bool
    """Fill the result's `token_ids` and `token_offsets`."""
    on_rows: OnRows | None
    """Gets each block of the result with its first row's index, and `values` is left empty.

    Blocks come in any order, and each row comes once.
    """


class RerankOptions(_TextOptions, total=False):
    """The keyword arguments of `rerank`. Those of `encode` mean the same here."""

    raw_scores: bool
    """Give the logits, without the checkpoint's activation."""


class ScoreOptions(_TextOptions, total=False):
    """The keyword arguments of `score`. A prompt is scored too, and there is none by default."""

    prefix: str | Sequence[int] | None
    return_tokens: bool


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """What attention computes. docs/attention.md has the formulas."""

    num_heads: int | None = None
    """Needed for a fused `qkv`."""
    q_scaling: float | None = None
    softcap: float | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    """How far a query sees to its left and to its right."""
    max_distance: int | None = None
    """Makes `relative_attention_bias` a table of T5's buckets."""
    plugin_config: Mapping[str, object] | None = None
    """The fields of TensorRT-LLM's BertAttention plugin, under its names."""
    block_size: int | None = None
    """Of the tensor `block_mask`: 128, which is the default, or 64."""


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Where a job's time went, as the coordinator saw it."""

    queue_ms: float
    upload_ms: float
    compute_ms: float
    download_ms: float
    total_ms: float
    device_ms: float
    """Of `compute_ms`, by the device's own clock. Only `Context.attend` measures it."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What really ran."""

    cp_size: int
    strategy: str
    mesh: list[int]
    """Head groups by ring positions."""
    transport: str
    kernel: str
    precision: str
    """Either "exact" or "sage"."""
    ranks: list[int]
    timings: Timings
    exchanged_bytes: int
    """What the ranks sent each other in one pass of attention."""
    notes: list[str]
    """Where the job ran otherwise than it asked, and why."""
    job_id: str
    route: str
    """How the tensors of `attend` travelled. Empty for other jobs."""
    weights: str = ""
    """What a model's matrices were multiplied in: "f32", "f16", "bf16" or "fp8"."""
    prefix: str = ""
    """Of a call with a prefix: "found" if the ranks still held it, or else "computed"."""
    density: float | None = None
    """Under a block mask, the share that it kept of the pairs that the other masks allow."""


@dataclass(frozen=True, kw_only=True)
class EncodeResult:
    """NumPy takes it for its `values`."""

    values: NDArray[np.float32]
    """A row for each input or each of its spans, or under pooling "none" for each token."""
    input_lengths: list[int]
    """The tokens of each sequence, after any truncation."""
    truncated: dict[int, int]
    """The index of each input that was cut, and the tokens that it had before."""
    report: Report
    token_ids: list[list[int]] | None = None
    """Of each sequence, under `return_tokens`. They line up with the rows of pooling "none"."""
    token_offsets: list[list[tuple[int, int]] | None] | None = None
    """Each token's (begin, end) in its text, or (0, 0) if it was added. None for input ids."""
    layers: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    """The columns of `values` for each of the `layers` that were asked for."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.values.astype(dtype or self.values.dtype, copy=bool(copy))


@dataclass(frozen=True, kw_only=True)
class RerankResult:
    scores: NDArray[np.float32]
    """One for each document, in their order. A row of them if the model has several labels."""
    input_lengths: list[int]
    """The tokens of each pair, after any truncation."""
    truncated: dict[int, int]
    """The index of each pair that was cut, and the tokens that it had before."""
    report: Report


@dataclass(frozen=True, kw_only=True)
class ScoreResult:
    logprobs: NDArray[np.float32]
    """The natural logarithm of each token's probability given those before it, with the sequences
    end to end. A sequence's first token gets 0."""
    input_lengths: list[int]
    """The tokens of each sequence, after any truncation."""
    truncated: dict[int, int]
    """The index of each input that was cut, and the tokens that it had before."""
    report: Report
    token_ids: list[list[int]] | None = None
    token_offsets: list[list[tuple[int, int]] | None] | None = None
    """These two are as an `EncodeResult`'s."""

    def by_input(self) -> list[NDArray[np.float32]]:
        """Each input's part of `logprobs`."""
        edges = itertools.accumulate(self.input_lengths, initial=0)
        return [self.logprobs[begin:end] for begin, end in itertools.pairwise(edges)]


@dataclass(frozen=True, kw_only=True)
class AttendResult:
    """NumPy arrays, or PyTorch tensors on the queries' device if those were one."""

    out: Any
    """In the input's type."""
    lse: Any
    """In float32."""
    report: Report


@dataclass(frozen=True, kw_only=True)
class Model:
    """The checkpoint that a service runs."""

    name: str
    architecture: str
    dtype: str
    vocab_size: int
    max_tokens: int
    width: int
    """Of a hidden state."""
    embedding_width: int
    """Of an embedding under pooling "auto"."""
    pooling: str
    normalize: bool
    prompts: dict[str, str]
    """By the names that `prompt_name` takes."""
    default_prompt_name: str
    fingerprint: str = ""
    """Changes with the weights, the configuration or the tokenizer."""
    labels: list[str] = field(default_factory=list)
    """What each score stands for. Empty if the checkpoint gives none."""
    classifier: bool = False
    """Whether it was trained for its scores, and not for embeddings."""
    layers: int = 0
    """It has one more hidden state than layers."""
    logprobs_obstacle: str = ""
    """Why `score` is refused. Empty if it is not."""
    revision: str = ""
    """The hub's commit that it was fetched at."""
    warnings: list[str] = field(default_factory=list)
    """Where results may differ from what its authors meant."""
    weights: str = ""
    """As in a `Report`."""
    batch_invariant: bool = False
    """Whether a text gives the same bits alone and in any batch, on a given number of ranks."""


@dataclass(frozen=True, kw_only=True)
class Rank:
    rank: int
    host: str
    pid: int
    device: str
    device_name: str
    kernels: list[str]
    """In the order of dispatch."""
    memory_budget_bytes: int
    memory_used_bytes: int
    device_uuid: str = ""
    """As nvidia-smi prints it. Empty for a CPU."""
    resident_weight_bytes: int = 0
    streamed_weight_bytes: int = 0
    """The model's weights that do not fit the budget, and are streamed from host memory."""
    streamed_bytes_per_pass: int = 0
    """What a pass through all the layers copies to the device."""
    streamed_bytes_per_second: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Status:
    ready: bool
    """True once every rank has joined, and from then on while jobs can run."""
    ranks: list[Rank]
    """The live ones."""
    expected_ranks: int
    transport: str
    model: str
    version: str
    queued_jobs: int
    running_jobs: int
    epoch: str
    model_revision: str = ""
    """The hub's commit that the model was fetched at."""
    model_fingerprint: str = ""
    warnings: list[str] = field(default_factory=list)
    """What makes the service slower or smaller than it could be, with the remedies."""
    queued_seconds: float = 0.0
    """How long the ranks will take over the work that they have accepted."""
