"""Fine-tunes SmolLM2-135M for 30 steps, stock and optimised, and compares the two loss curves."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import xpunorm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGEST_GAP = 1e-3


def losses(optimised: bool, steps: int, device: torch.device) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).train()
    if optimised:
        xpunorm.optimize(model)
        print(f"Optimised, on the {xpunorm.available_backends(device)[0]} backend")
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    curve = []
    for step in range(steps):
        text = f"A row of {3 + 7 * step} values is scaled by its root mean square, and then by {step + 2} weights."
        tokens = tokenizer(text, return_tensors="pt").input_ids.to(device)
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        curve.append(loss.item())
    return curve


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    curves = list(zip(losses(False, steps, device), losses(True, steps, device), strict=True))
    print("step   stock     ours")
    for step, (stock, ours) in enumerate(curves, 1):
        print(f"{step:4} {stock:7.4f}  {ours:7.4f}")
    gap = max(abs(stock - ours) for stock, ours in curves)
    print(f"The curves differ by at most {gap:.1e}")
    return int(not gap < LARGEST_GAP)


if __name__ == "__main__":
    raise SystemExit(main())
