"""The part of the chaos run that lives in the ranks. It is copied into the project under test."""

import json
import time

from faults import Faults

import rank_runtime as rt

STEP_S = 0.25


class OrderedFaults(Faults):
    def before_step(self, step: int) -> None:
        ctx = rt.context()
        if not (self.folder / "crawl").exists():
            return
        if ctx.rank == 0:
            with (self.folder / "timeline").open("a") as timeline:
                print(json.dumps([time.time(), ctx.attempt, step]), file=timeline)
        order = self.folder / f"order-{ctx.rank}"
        if order.exists():
            kind = order.read_text()
            order.unlink()
            getattr(self, kind)(lambda: (self.folder / "fired").write_text(str(time.time())))
        time.sleep(STEP_S)
