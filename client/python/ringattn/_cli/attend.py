"""`ringattn attend`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .._files.output import check_output
from .._files.tensors import read_tensors, write_tensors
from .._types import AttentionOptions, Route
from . import console, options


def attend(
    *,
    source: Annotated[
        Path, Argument(metavar="IN.safetensors", help="Holds q, k and v, or a fused qkv.")
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT.safetensors", help="Gets out and lse.")
    ],
    causal: options.Causal = False,
    window: options.Window = None,
    block_size: options.BlockSize = None,
    num_heads: Annotated[int | None, Option(metavar="N", help="Needed for a fused qkv.")] = None,
    q_scaling: Annotated[
        float | None, Option(metavar="S", help="Scores are divided by sqrt(size) * S.")
    ] = None,
    softcap: Annotated[
        float | None, Option(metavar="C", help="Scores become C * tanh(score / C).")
    ] = None,
    max_distance: Annotated[
        int | None, Option(metavar="N", help="Read relative_attention_bias as T5's buckets.")
    ] = None,
    plugin_config: Annotated[
        Path | None, Option(metavar="FILE.json", help="TensorRT-LLM's BertAttention fields.")
    ] = None,
    execution: options.Execution,
    route: Annotated[Route, Option(help="How the tensors travel.")] = "auto",
    timeout: options.Timeout = None,
    as_json: options.Json = False,
    service: options.Service,
) -> None:
    """Compute attention over the tensors in a safetensors file.

    It may also hold input_lengths, kv_lengths, block_mask, and relative_attention_bias or
    alibi_slopes.
    """
    from .._sdk.attend import AttendJob
    from .._sdk.plugin import read_plugin_config

    check_output(output, [source, plugin_config, *service.paths])
    attention = AttentionOptions(
        num_heads=num_heads,
        q_scaling=q_scaling,
        softcap=softcap,
        causal=causal,
        window=options.parse_window(window),
        max_distance=max_distance,
        block_size=block_size,
        plugin_config=read_plugin_config(plugin_config) if plugin_config else None,
    )
    how = execution.read()  # A bad flag is named before any file is read.
    job = AttendJob(read_tensors(source), attention, how, route)

    with (
        write_tensors(output) as writer,
        service.connect(job.ranks_needed) as client,
        console.progress_bars() as on_progress,
    ):
        report = job.run(client._channel, client._router, writer, timeout, on_progress)

    console.print_notes(report.notes)
    if as_json:
        console.print_json(report)
    else:
        console.print_summary(f"wrote {output}", report)
