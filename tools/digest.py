"""Writes a digest of every harness case's outputs and gradients, or compares with one written earlier.

A change that should keep the bits is checked by running this before and after it, on one machine.
"""

import argparse
import hashlib
import json
import multiprocessing
from pathlib import Path

import torch

from xpunorm import functional, testing
from xpunorm.testing._case import arguments, make_tensors
from xpunorm.testing._check import name_results


def _digest(job: tuple[int, str, str]) -> tuple[str, str]:
    number, backend, device = job
    case = testing.cases()[number]
    torch.set_num_threads(1)
    tensors = make_tensors(case, torch.device(device), torch.empty)
    returned = getattr(functional, case.op)(**arguments(case, tensors), backend=backend)
    results = list(name_results(case, returned).values())
    if case.differentiable:
        generator = torch.Generator().manual_seed(0)
        incoming = [torch.randn(each.shape, generator=generator).to(each) for each in results]
        results += torch.autograd.grad(results, [each for each in tensors.values() if each.requires_grad], incoming)
    digest = hashlib.sha256()
    for result in results:
        digest.update(f"{result.dtype}{list(result.shape)}".encode())
        digest.update(result.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return f"{backend} {device} {case.name}", digest.hexdigest()[:16]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("write", "compare"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", nargs="+", default=["sycl", "triton"])
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    jobs = [(at, backend, options.device) for backend in options.backend for at in range(len(testing.cases()))]
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        digests = dict(pool.imap(_digest, jobs))
    if options.action == "write":
        options.file.write_text(json.dumps(digests, indent=0))
        print(f"Wrote {len(digests)} digests")
        return 0
    earlier = json.loads(options.file.read_text())
    shared = [name for name in digests if name in earlier]
    changed = [name for name in shared if digests[name] != earlier[name]]
    print(*changed, f"{len(changed)} of {len(shared)} digests changed; {len(digests) - len(shared)} are new", sep="\n")
    return int(bool(changed) or not shared)


if __name__ == "__main__":
    raise SystemExit(main())
