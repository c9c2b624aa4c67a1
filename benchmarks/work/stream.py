"""`stream.py BATCH`: a plain loop over a stream, which is preempted at that batch and notes when it trains again."""

import os
import signal
import sys
import time

import torch

STOP_AT = int(sys.argv[1])


class Numbers(torch.utils.data.IterableDataset):
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.tensor([self.position % 7.0])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


os.environ["BEGAN_AT"] = str(time.time())
weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.001)
for index, batch in enumerate(torch.utils.data.DataLoader(Numbers(), batch_size=None)):
    (weight - batch).square().backward()
    optimizer.step()
    optimizer.zero_grad()
    if index == STOP_AT and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGUSR2)
    if index == STOP_AT + 5:
        with open("figures.json", "w") as file:
            print(time.time() - float(os.environ["BEGAN_AT"]), file=file)
        break
