"""Scores a checkpoint of train.py on points that it has not seen."""

import sys

import torch

import rank_runtime as rt

model = torch.nn.Sequential(
    torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
)
model.load_state_dict(torch.load(sys.argv[1]))
points = torch.randn(1024, 4, generator=torch.Generator().manual_seed(1))
with torch.no_grad():
    rt.log(test_error=(model.eval()(points).squeeze(1) - points.sum(1).sin()).abs().mean())
