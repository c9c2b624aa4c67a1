"""Times the writing of a new small file, and the reading of one, in microseconds. It takes a folder to do that in."""

import json
import os
import statistics
import sys
import time


def median_us(path_of, mode):
    times = []
    for number in range(3000):
        began = time.perf_counter()
        with open(path_of(number), mode) as file:
            file.write("sample") if mode == "w" else file.read()
        times.append(1e6 * (time.perf_counter() - began))
    return statistics.median(times)


os.mkdir(out := f"{sys.argv[1]}/out-{os.getpid()}")
figures = {
    "write": median_us(f"{out}/{{}}".format, "w"),
    "read": median_us(lambda _: f"{sys.argv[1]}/data", "r"),
}
with open("figures.json", "w") as result:
    json.dump(figures, result)
