"""The kernels share torch's OpenMP threads, whichever compiler built them."""

from tests.processes import run_code


def test_a_large_kernel_starts_the_threads_that_torch_then_uses():
    code = """
        import os, torch
        from tests.native import run_natively

        def threads():
            return len(os.listdir("/proc/self/task"))

        torch.set_num_threads(1)
        x = torch.ones(1 << 20)
        run_natively(torch.neg, x)
        torch.set_num_threads(3)
        before = threads()
        result, program = run_natively(torch.neg, x)
        after_kernel = threads()
        assert program.kernels == ["chain"] and torch.equal(result, -x)
        print(after_kernel - before, threads() - after_kernel)
    """
    assert run_code(code).stdout.split() == ["2", "0"]
