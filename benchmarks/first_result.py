"""A whole process that loads a model, gives its first result, and prints its peak memory in MB. It imports no torch.

python benchmarks/first_result.py fastexec|onnxruntime MODEL FOLDER

The folder has the inputs, as 0.npy and so on, and gets result.npy.
"""

import os
import sys

import numpy

route, model, folder = sys.argv[1:]
inputs = [numpy.load(f"{folder}/{name}") for name in sorted(os.listdir(folder)) if name[0].isdigit()]
if route == "fastexec":
    import fastexec

    results = fastexec.load(model)(*inputs)
else:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    results = session.run(None, {port.name: each for port, each in zip(session.get_inputs(), inputs, strict=True)})
assert "torch" not in sys.modules
numpy.save(f"{folder}/result.npy", results[0] if isinstance(results, (tuple, list)) else results)
with open("/proc/self/status") as status:
    print(next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024)
