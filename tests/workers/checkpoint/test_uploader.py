import pytest
import torch

from vattn.workers.checkpoint import uploader

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_slices_of_any_layout_arrive_whole_and_converted(device, monkeypatch):
    monkeypatch.setattr(uploader, "PIECE_BYTES", 1000)
    stored = torch.randn(70, 600, generator=torch.Generator().manual_seed(0)).bfloat16()
    parts = [stored, stored[:, 5:50], stored.T, stored[3], stored.view(2, 35, 600).float()]
    with torch.inference_mode(), uploader.Uploader() as copies:
        outs = [torch.full(part.shape, torch.nan, device=device) for part in parts]
        for out, part in zip(outs, parts, strict=True):
            copies.start_copy(out, part)
        copies.finish()
        assert all(torch.equal(out.cpu(), part.float()) for out, part in zip(outs, parts, strict=True))


def test_a_failed_copy_is_raised_once():
    with uploader.Uploader() as copies:
        copies.start_copy(torch.empty(4, 3), torch.empty(4, 5))
        with pytest.raises(RuntimeError, match="size of tensor"):
            copies.finish()
        copies.finish()
