"""Opens a device's back end, and fits a cache's geometry to what that device allows."""

from dataclasses import replace

import torch

from vattn.kvmem.backends.base import Backend, ExportingBackend
from vattn.kvmem.backends.host import ExportingHostBackend, HostBackend
from vattn.kvmem.geometry import MAX_ROWS, Geometry
from vattn.kvmem.sizes import format_size


def open_backend(device: torch.device) -> Backend:
    if device.type == "cuda":
        from vattn.kvmem.backends.cuda import CudaBackend  # late, since cuda-python is optional

        return CudaBackend(device)
    if device.type == "cpu":
        return HostBackend()
    raise ValueError(f"There is no virtual memory back end for {device.type!r}; use 'cuda' or 'cpu'.")


def open_exporting_backend(device: torch.device) -> ExportingBackend:
    if device.type == "cuda":
        from vattn.kvmem.backends.cuda import CudaBackend

        return CudaBackend(device, exports=True)
    return ExportingHostBackend()


def fit_geometry(backend: Backend, geometry: Geometry, min_slots: int) -> Geometry:
    """Fit a geometry to a device: choose a page size if it has none, align it, and drop slots that do not fit."""
    page = geometry.page_bytes or geometry.default_page_bytes(backend.granularity)
    while not geometry.page_bytes and page * backend.max_mappings < geometry.slot_bytes:
        page *= 2  # otherwise one long request would run out of mappings
    if page % backend.granularity:
        raise ValueError(
            f"The page size must be a multiple of {format_size(backend.granularity)} on {backend.device}, "
            f"but it is {format_size(page)}."
        )
    geometry = replace(geometry, page_bytes=page).aligned()
    most = min(MAX_ROWS // geometry.max_tokens, backend.address_bytes // geometry.slot_bytes)
    if most < min_slots:
        raise ValueError(f"There are addresses for {most} slots of {geometry.max_tokens} tokens, not {min_slots}.")
    return replace(geometry, slots=min(geometry.slots, most))
