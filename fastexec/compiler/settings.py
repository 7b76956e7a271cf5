"""The Inductor settings that every region is compiled with, whatever the user's config says."""

from typing import Any

#: Those that keep results equal to eager's, with the weights read where they lie.
FAITHFUL: dict[str, Any] = {
    "assert_indirect_indexing": True,
    "cpp.enable_floating_point_contract_flag": "off",
    "cpp.enable_unsafe_math_opt_flag": False,
    "emulate_precision_casts": True,
    "freezing": False,
    "joint_graph_constant_folding": False,  # it turns NaN * 0 into 0
    "layout_optimization": False,  # it copies convolution weights on each call
    "pattern_matcher": False,  # its rewrites change rounding and NaNs, and take seconds to set up
    "size_asserts": True,
    "triton.cudagraphs": False,  # a replay overwrites the outputs of the call before
}

PINNED: dict[str, Any] = {
    **FAITHFUL,
    # Starting threads costs microseconds, which Inductor's default spends on a thousand elements.
    "cpp.min_chunk_size": 8192,
    "cpp.dynamic_threads": False,
    # The rest keep the wrapper to the plain form that the linker reads.
    "alignment_asserts": False,
    "benchmark_harness": False,
    "comprehensive_padding": False,
    "coordinate_descent_tuning": False,
    "cpp.enable_kernel_profile": False,
    "cpp_wrapper": False,
    "cpu_backend": "cpp",
    "fx_wrapper": False,
    "graph_partition": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "memory_planning": False,
    "nan_asserts": False,
    "profiler_mark_wrapper_call": False,
}
