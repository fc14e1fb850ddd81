"""Device and precision selection, and torch's process-wide state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits

from nlpexp.errors import SettingsError, translate_memory_errors
from nlpexp.kernels.compiling import always_compile
from nlpexp.utils.threads import get_thread_count


def choose_device(name: str) -> torch.device:
    """Return the device for `device=name`. Raise `SettingsError` if it is unavailable."""
    if name == "auto":
        # Apple's GPU is opt-in: it is often slower than its CPU on small recurrent models.
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name not in ("cpu", "cuda", "mps"):
        raise SettingsError(f"Unknown device {name}. Choose auto, cpu, cuda or mps.")
    if not torch.get_device_module(name).is_available():
        raise SettingsError(
            f"device={name} needs a GPU, and this torch ({torch.__version__}) finds none. "
            "Use device=cpu, or install a build of torch for your GPU."
        )
    if name == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # or "fp32" LSTMs keep only 10 bits
    return torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def choose_precision(name: str, device: torch.device) -> str:
    """Return "bf16" or "fp32" for `trainer.precision=name` on `device`."""
    if name == "auto":
        return "bf16" if has_bf16(device) else "fp32"
    if name == "bf16" and not has_bf16(device):
        raise SettingsError(
            f"trainer.precision=bf16 needs hardware that this {device.type} lacks. "
            "Use trainer.precision=auto or fp32."
        )
    return name


@contextmanager
def configure_torch(seed: int, threads: int | None) -> Iterator[None]:
    """Set torch's `seed` and number of `threads`, and restore the caller's state on exit."""
    previous_threads = get_thread_count()
    was_flushing = (torch.tensor(1e-38) / 10).item() == 0
    # Before any parallel work, so that worker threads inherit it. Denormals are slow.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads or previous_threads)
    # Freeing a block this large raises glibc's mmap threshold. Otherwise each large tensor is
    # mapped and unmapped, and every step incurs page faults.
    torch.empty(31 << 20, dtype=torch.uint8)
    always_compile()
    hint = "Use a smaller model or vocabulary, or raise trainer.micro_batches."
    try:
        with (
            translate_memory_errors(hint),
            threadpool_limits(torch.get_num_threads(), "blas"),  # NumPy's and SciPy's
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
        ):
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(previous_threads)
        torch.set_flush_denormal(was_flushing)
