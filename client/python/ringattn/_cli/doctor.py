"""`ringattn doctor`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .._access import Access
from .._errors import Error, InvalidInputError
from .._types import Device, Transport
from . import console, options

if TYPE_CHECKING:
    from .._doctor.verdicts import Check, Survey


def _examine_host(
    device: Device, transport: Transport, addresses: list[str], as_json: bool
) -> list[str]:
    """Prints the findings, and returns the names of those that failed."""
    from .._local.doctor import examine
    from .._sdk.rpc import check_address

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
    return failed


def _print_survey(survey: "Survey", checks: list["Check"]) -> None:
    for check in checks:
        print(f"{'ok' if check.ok else 'failed':8} {check.name:14} {check.detail}")
    for warning in survey.status.warnings:
        print(f"{'warning':8} {warning}")
    if survey.runs:
        print(f"\n{'ranks':>5}  {'strategy':8} {'ms':>10} {'predicted':>10}")
    for run in survey.runs:
        predicted = "unknown" if run.predicted_ms is None else f"{run.predicted_ms:,.2f}"
        print(f"{run.ranks:5}  {run.strategy:8} {run.ms:10,.2f} {predicted:>10}")


def _survey_as_json(survey: "Survey", checks: list["Check"]) -> str:
    links = [
        {"from": one.source, "to": one.target, "transport": one.transport}
        | {"gb_per_s": one.gb_per_s, "intact": one.intact}
        for one in survey.links
    ]
    return json.dumps(
        {
            "ok": all(check.ok for check in checks),
            "checks": list(map(dataclasses.asdict, checks)),
            "links": links,
            "scaling": list(map(dataclasses.asdict, survey.runs)),
            "ranks": [
                {"rank": rank, "ms": ms, "stall_ms": survey.stall_ms.get(rank)}
                for rank, ms in survey.rank_ms.items()
            ],
            "status": dataclasses.asdict(survey.status),
        }
    )


def _examine_service(server: str, access: Access, seconds: float, as_json: bool) -> list[str]:
    """Prints the checks, and returns the names of those that failed."""
    from .._doctor.survey import take_survey
    from .._doctor.verdicts import judge
    from .._sdk.client import Client

    with Client(server, **access) as client, console.progress_bars():
        survey = take_survey(client, seconds)
    checks = judge(survey)
    if as_json:
        print(_survey_as_json(survey, checks))
    else:
        _print_survey(survey, checks)
    return [check.name for check in checks if not check.ok]


def _refuse(why: str, **flags: object) -> None:
    given = [f"--{name.replace('_', '-')}" for name, v in flags.items() if v not in (None, "auto")]
    if given:
        raise InvalidInputError(f"{', '.join(given)} cannot be used {why}")


def doctor(
    *,
    device: options.Device = "auto",
    transport: options.Transport = "auto",
    listen: Annotated[
        list[str] | None,
        Option(metavar="HOST:PORT", help="An address that must be free. It may be repeated."),
    ] = None,
    as_json: options.Json = False,
    server: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Check this running service, instead of this host."),
    ] = None,
    seconds: Annotated[
        float | None,
        options.seconds_option("S", "How long to time each of its jobs. By default 1."),
    ] = None,
    credentials: options.Credentials,
) -> None:
    """Check that this host can serve, or check a running service's ranks and links."""
    if server is None:
        _refuse("without --server", seconds=seconds, **vars(credentials))
        failed = _examine_host(device, transport, listen or [options.DEFAULT_ADDRESS], as_json)
    else:
        why = "with --server: a running service has its own settings"
        _refuse(why, device=device, transport=transport, listen=listen or None)
        failed = _examine_service(server, credentials.access(server), seconds or 1, as_json)
    if failed:
        raise Error(f"{console.counted(len(failed), 'check')} failed: {', '.join(failed)}")
