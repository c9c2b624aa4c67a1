"""`plain_gpt.py MODEL STEPS`: a loop that knows nothing of Reprise, and times itself."""

import json
import sys
import time
from pathlib import Path

import torch
from gpt_model import Gpt

device, num_steps = "cuda" if torch.cuda.is_available() else "cpu", int(sys.argv[2])
with torch.device(device):
    model = Gpt(**json.loads(sys.argv[1]))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
times = []
for step in range(num_steps + 5):
    with torch.autocast(device, torch.bfloat16):
        loss = model()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in (4, num_steps + 4):
        loss.item()
        times.append(time.perf_counter())
Path("figures.json").write_text(json.dumps(times[1] - times[0]))
