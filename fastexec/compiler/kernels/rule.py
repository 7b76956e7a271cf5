"""When a kernel beats the library, and when it pays to use threads."""


def threads_for(multiply_adds: int, threads: int) -> int:
    return max(1, min(threads, multiply_adds // 100_000))


def matmul_wins(m: int, n: int, k: int) -> bool:
    return min(m, n, k) <= 16 or m * n * k <= 64**3


def attention_wins(queries: int, keys: int) -> bool:
    return queries <= 32


def convolution_wins(filters: int, positions: int, depth: int) -> bool:
    return filters * positions * depth <= 2**22
