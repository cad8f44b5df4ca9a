"""`ringattn doctor`."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from .._errors import Error
from . import console, options


def doctor(
    device: options.Device = "auto",
    transport: options.Transport = "auto",
    listen: Annotated[
        list[str] | None,
        Option(metavar="HOST:PORT", help="An address that must be free. It may be repeated."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check that this host can serve, and run a tiny ring on it."""
    from .._local.doctor import examine
    from .._sdk.rpc import check_address

    addresses = listen or [options.DEFAULT_ADDRESS]
    for address in addresses:
        check_address(address, lowest_port=0)
    findings = []
    for finding in examine(device, transport, addresses):
        findings.append(finding)
        if not as_json:
            print(f"{finding.result:8} {finding.check:14} {finding.detail}", flush=True)
            if finding.remedy:
                print(f"{'':23} {finding.remedy}", flush=True)
    failed = [finding.check for finding in findings if finding.result == "failed"]
    if as_json:
        print(json.dumps({"ok": not failed, "checks": list(map(dataclasses.asdict, findings))}))
    if failed:
        raise Error(f"{console.counted(len(failed), 'check')} failed: {', '.join(failed)}")
