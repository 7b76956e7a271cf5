"""What people serve these models with today: ONNX Runtime and llama.cpp."""

import ctypes
import tempfile

import huggingface_hub
import torch
from transformers import AutoModelForCausalLM

#: all-MiniLM-L6-v2 as exported by Optimum, with its batch and length free.
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"


def minilm_as_onnx():
    return huggingface_hub.hf_hub_download(MINILM_ONNX, "onnx/model.onnx")


def minilm_on_onnx_runtime(path=None):
    """A function from the tokenizer's tensors to the last hidden state. `path` names another file of the model."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    # Its idle threads would otherwise spin through the turns of the other contenders.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path or minilm_as_onnx(), options)
    names = [each.name for each in session.get_inputs()]
    return lambda **given: torch.from_numpy(session.run(None, {name: given[name].numpy() for name in names})[0])


def _save_as_gguf(name, path):
    import gguf

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    hyperparameters = {
        file.add_vocab_size: config.vocab_size,
        file.add_context_length: config.max_position_embeddings,
        file.add_embedding_length: config.hidden_size,
        file.add_block_count: config.num_hidden_layers,
        file.add_feed_forward_length: config.intermediate_size,
        file.add_head_count: config.num_attention_heads,
        file.add_head_count_kv: config.num_key_value_heads,
        file.add_layer_norm_rms_eps: config.rms_norm_eps,
        file.add_tokenizer_model: "none",
    }
    for add, value in hyperparameters.items():
        add(value)
    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        file.add_tensor(renamed.get_name(key, try_suffixes=(".weight",)), weight.detach().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def llama_cpp_steps(name, kind="BF16"):
    """A function that runs so many bare decoding steps of a Llama-style model in that format, and ticks after each.

    It has no prompt, tokenizer or sampler, and its rotary weights are not permuted, so it serves for timing only.
    """
    import llama_cpp as llama

    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = f"{folder}/float32.gguf", f"{folder}/narrow.gguf"
        _save_as_gguf(name, wide)
        conversion = llama.llama_model_quantize_default_params()
        conversion.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        assert llama.llama_model_quantize(wide.encode(), narrow.encode(), ctypes.byref(conversion)) == 0
        model = llama.llama_model_load_from_file(narrow.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    context, token = llama.llama_init_from_model(model, settings), (llama.llama_token * 1)(100)

    def steps(count, tick):
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        for _ in range(count):
            assert llama.llama_decode(context, llama.llama_batch_get_one(token, 1)) == 0
            llama.llama_synchronize(context)
            tick()

    return steps
