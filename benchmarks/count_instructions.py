"""Runs under callgrind, and dumps one count for each way to call an empty function."""

import ctypes
import sys

import fastexec

import thunder

CALLS = 2000


def empty():
    pass


def main(library):
    requests = ctypes.CDLL(library)
    routes = {"plain call": empty, "Thunder": thunder.jit(empty), "fastexec.jit": fastexec.jit(empty)}
    for call in list(routes.values()) * 100:
        call()
    for name, call in routes.items():
        requests.start()
        for _ in range(CALLS):
            call()
        requests.dump(f"{name} x {CALLS}".encode())


if __name__ == "__main__":
    main(sys.argv[1])
