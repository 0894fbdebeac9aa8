"""Checks that precede the process group, over the launcher's store: ranks with different backends cannot connect."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import msgspec
import torch.distributed as dist

from winsum.errors import InputError
from winsum.trainer.distributed.devices import DeviceReport, validate_device_reports
from winsum.trainer.distributed.network import configure_gloo_interface, find_source_address

_ACKNOWLEDGEMENT_TIMEOUT = timedelta(seconds=30)


class _RankReport(msgspec.Struct):
    device: DeviceReport
    source_address: str | None


@contextlib.contextmanager
def run_preflight(device_report: DeviceReport, timeout: timedelta) -> Iterator[None]:
    """Validates every rank's device, and selects Gloo's interface. Collective.

    Initialize the process group inside the block, which keeps the store open for ranks that are still reading it.
    """
    launcher_store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    # The launcher's store outlives restarted ranks.
    store = dist.PrefixStore(f"winsum/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", launcher_store)
    local_report = _RankReport(device_report, find_source_address(os.environ["MASTER_ADDR"]))
    store.set(f"report/{rank}", msgspec.json.encode(local_report).decode())
    encoded_reports = store.multi_get([f"report/{index}" for index in range(world_size)])
    reports = [msgspec.json.decode(encoded, type=_RankReport) for encoded in encoded_reports]
    try:
        validate_device_reports([report.device for report in reports])
    except InputError:
        # The store closes when the first node exits, so wait until every rank has read the reports.
        with contextlib.suppress(dist.DistError):
            store.set(f"acknowledged/{rank}", "")
            store.wait([f"acknowledged/{index}" for index in range(world_size)], _ACKNOWLEDGEMENT_TIMEOUT)
        raise
    configure_gloo_interface(rank, [report.source_address for report in reports])
    yield
