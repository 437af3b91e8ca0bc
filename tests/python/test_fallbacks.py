"""The package on a PyTorch that has none of the private names that it prefers."""

import subprocess
import sys

SCRIPT = """
import pkgutil, torch
from unittest import mock

with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError) as asked:
    import libmoe
assert asked.called

from libmoe._torch_private import bytes_at
import reference

device = torch.device(DEVICE)
for autocast, bound in (False, 1e-5), (True, 2e-2):
    tensors = reference.make_experts(device)
    inputs = [tensors[name] for name in ("x", "gate_up", "down")]
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        got = libmoe.experts(**tensors)
    want = reference.experts(**tensors)
    for ours, theirs in zip(*([y, *torch.autograd.grad(y.sum(), inputs)] for y in (got, want))):
        assert (ours - theirs).norm() < bound * theirs.norm()

logits = torch.randn(5, 8, device=device)
assert torch.equal(libmoe.route(logits, 2)[1], logits.topk(2).indices)
assert torch.equal(bytes_at(logits.data_ptr(), 32, logits.device).view(torch.float32), logits[0])
"""


def test_public_fallbacks(device, request):
    script = f"import sys; sys.path.append({str(request.path.parent)!r})\n" + SCRIPT
    subprocess.run([sys.executable, "-c", script.replace("DEVICE", repr(device.type))], check=True)
