"""Recurrent layers: `Recurrent` is one layer, and `Bidirectional` a stack over packed sentences."""

from functools import reduce
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.functional import linear

from nlpexp.nn.layers import ACTIVATIONS, Activation, ActivationName, Dropout, get_compute_dtype
from nlpexp.nn.layout import Layout
from nlpexp.protocols import Carried

Cell = Literal["lstm", "gru", ActivationName]  # an activation stands for the Elman RNN with it
CellName = Literal["lstm", "gru", "rnn"]

GATE_COUNTS = {"lstm": 4, "gru": 3} | dict.fromkeys(ACTIVATIONS, 1)
FUSED_OPERATORS = {"lstm": "lstm", "gru": "gru", "tanh": "rnn_tanh", "relu": "rnn_relu"}
MIN_BF16_HIDDEN_SIZE = 128  # below it, setting up each bf16 product costs more than it saves
MIN_GRADIENT_PEAK = 1e-30  # avoids dividing a gradient of zeros by zero

# (d, y) to d × the derivative at the point where the function's value is y.
sigmoid_backward = torch.ops.aten.sigmoid_backward
tanh_backward = torch.ops.aten.tanh_backward


class Bidirectional(nn.Module):
    """`layers` bidirectional layers over inputs of `size`, with `hidden` units per direction.

    The attribute `size` is that of the output. Padding changes no token's state.
    """

    def __init__(self, cell: CellName, size: int, hidden: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.size = 2 * hidden if layers else size
        self.layers = nn.ModuleList(
            nn.ModuleList(
                Recurrent("tanh" if cell == "rnn" else cell, self.size if i else size, hidden)
                for _direction in range(2)
            )
            for i in range(layers)
        )
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """Map `x` [tokens, size] to [tokens, 2 hidden], with the forward states first."""
        rounded = x.is_cpu and torch.is_autocast_enabled("cpu")
        for index, directions in enumerate(self.layers):
            x = self.dropout(x) if index else x
            states = [
                layout.unpad(layer(layout.pad_by_repeating(x, backwards, rounded))[0], backwards)
                for layer, backwards in zip(directions.children(), (False, True), strict=True)
            ]
            x = torch.cat(states, 1).to(x.dtype)
        return x


class Recurrent(nn.Module):
    """One LSTM, GRU or Elman layer. Its weights have the names and layout of torch's layers."""

    def __init__(self, cell: Cell, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.cell, self.hidden_size = cell, hidden_size

        def initialize(*columns: int) -> nn.Parameter:
            values = torch.empty(GATE_COUNTS[cell] * hidden_size, *columns)
            return nn.Parameter(values.uniform_(-1, 1) / hidden_size**0.5)

        self.weight_ih_l0, self.weight_hh_l0 = initialize(input_size), initialize(hidden_size)
        self.bias_ih_l0, self.bias_hh_l0 = initialize(), initialize()

    def forward(
        self, x: Tensor, state: Carried = (), weight_dropout: nn.Module | None = None
    ) -> tuple[Tensor, Carried]:
        """Map `x` [time, rows, d] to [time, rows, hidden] and the final state, (h,) or (h, c)."""
        dtype = self.weight_hh_l0.dtype
        if not state:
            state = (x.new_zeros(1, x.shape[1], self.hidden_size),) * (1 + (self.cell == "lstm"))
        w = weight_dropout(self.weight_hh_l0) if weight_dropout else self.weight_hh_l0
        # On a CPU, torch has a fused operator only for the LSTM.
        is_fused = self.cell == "lstm" if x.is_cpu else self.cell in FUSED_OPERATORS
        run = self._run_fused if is_fused else self._run_loop
        y, *final_state = run(x.to(dtype), w, tuple(part.to(dtype) for part in state))
        return y, tuple(part.to(dtype) for part in final_state)

    def _run_fused(self, x: Tensor, w: Tensor, state: Carried) -> Carried:
        weights = [self.weight_ih_l0, w, self.bias_ih_l0, self.bias_hh_l0]
        if not x.is_cuda:
            return self._call_torch(x, state, weights)
        # cuDNN needs the weights in one block of memory.
        inputs: Carried = torch.cat([weight.flatten() for weight in weights]), x, *state
        # Its fastest kernels need float16, whose range suits only the cells with gates.
        is_half = get_compute_dtype(w) != w.dtype and GATE_COUNTS[self.cell] > 1
        region = HalfPrecisionRegion() if is_half else None
        block, x, *initial_state = region.cast_inputs(inputs) if region else inputs
        parts = block.split([weight.numel() for weight in weights])
        weights = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
        with torch.autocast(x.device.type, enabled=False):
            outputs = self._call_torch(x, tuple(initial_state), weights)
        return region.cast_outputs(outputs) if region else outputs

    def _call_torch(self, x: Tensor, state: Carried, weights: list[Tensor]) -> Carried:
        # has_biases, num_layers, dropout, train, bidirectional, batch_first
        options = True, 1, 0.0, torch.is_grad_enabled(), False, False
        hx = state if self.cell == "lstm" else state[0]
        return getattr(torch, FUSED_OPERATORS[self.cell])(x, hx, weights, *options)

    def _run_loop(self, x: Tensor, w: Tensor, state: Carried) -> Carried:
        dtype = get_compute_dtype(w) if self.hidden_size >= MIN_BF16_HIDDEN_SIZE else w.dtype
        tensors = x, self.weight_ih_l0, self.bias_ih_l0, w, self.bias_hh_l0, *state
        x, w_x, b_x, w, b, h0 = (tensor.to(dtype) for tensor in tensors)
        with torch.autocast(x.device.type, enabled=False):
            inputs = linear(x, w_x, b_x), w, b, h0[0]
            if self.cell == "gru":
                h = GruFunction.apply(*inputs)
            else:
                h = ElmanFunction.apply(*inputs, ACTIVATIONS[self.cell])
            return h, h[-1:]


class ElmanFunction(Function):
    """h = f(x + W h + b) over a whole sequence. Returns the states [time, rows, hidden].

    `x` [time, rows, gates × hidden] is the projected input, `w` [gates × hidden, hidden] and `b`
    are the recurrent weights, and `h0` [rows, hidden] is the initial state. The backward pass
    computes the gradient of `w` in one product, where autograd would accumulate it at each step.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor, h0: Tensor, f: Activation) -> Tensor:
        h, w_t = _allocate_states(h0, len(x)), w.T
        torch.add(x, b, out=h[1:])
        for previous, current in pairwise(h):
            f.in_place(current.addmm_(previous, w_t))
        ctx.save_for_backward(w, h)
        ctx.f = f
        return h[1:]

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        w, h = ctx.saved_tensors
        d_h, d_x = _prepend_zero_step(d_outputs[0]), ctx.f.derivative(h[1:])
        for d_previous, d_current, d_sum in _reverse_steps(d_h[:-1], d_h[1:], d_x):
            d_previous.addmm_(d_sum.mul_(d_current), w)
        return d_x, *_compute_weight_gradients(d_x, h), d_h[0], None


class GruFunction(Function):
    """Like `ElmanFunction`, for a GRU with its gates in torch's order.

    u = W h + b;  r, z = σ(x + u);  n = tanh(x + r u);  h = z h + (1 - z) n
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, b: Tensor, h0: Tensor) -> Tensor:
        h, size = _allocate_states(h0, len(x)), h0.shape[1]
        x_rz, x_n = x.split([2 * size, size], 2)
        u, n = torch.empty_like(x), x_n.clone(memory_format=torch.contiguous_format)
        rz, u_n = u.split([2 * size, size], 2)
        r, z = rz.chunk(2, 2)
        torch.add(x_rz, b[: 2 * size], out=rz)
        u_n.copy_(b[2 * size :])
        w_t, steps = w.T, zip(pairwise(h), u, rz, r, z, u_n, n, strict=True)
        for (previous, current), u_t, rz_t, r_t, z_t, u_n_t, n_t in steps:
            u_t.addmm_(previous, w_t)
            rz_t.sigmoid_()
            torch.lerp(n_t.addcmul_(r_t, u_n_t).tanh_(), previous, z_t, out=current)
        ctx.save_for_backward(w, h, u, n)
        return h[1:]

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        w, h, u, n = ctx.saved_tensors
        r, z, u_n = u.chunk(3, 2)
        d_h = _prepend_zero_step(d_outputs[0])
        d_n = tanh_backward(1 - z, n)  # d_n and d_u assume d_h = 1, until they are scaled by it
        d_u = torch.stack(
            [sigmoid_backward(d_n * u_n, r), sigmoid_backward(h[:-1] - n, z), d_n * r], 2
        )
        steps = _reverse_steps(d_h[:-1], d_h[1:], d_h[1:, :, None], d_u, d_u.flatten(2), z)
        for d_previous, d_current, d_scale, d_gates, d_u_t, z_t in steps:
            d_gates.mul_(d_scale)
            d_previous.addcmul_(d_current, z_t).addmm_(d_u_t, w)
        d_w, d_b = _compute_weight_gradients(d_u.flatten(2), h)
        torch.mul(d_n, d_h[1:], out=d_u[:, :, 2])  # d_u is now the gradient of x
        return d_u.flatten(2), d_w, d_b, d_h[0]


def _allocate_states(h0: Tensor, step_count: int) -> Tensor:
    """Return a buffer [1 + step_count, rows, hidden] whose first step is `h0`."""
    states = h0.new_empty(1 + step_count, *h0.shape)
    states[0] = h0
    return states


def _reverse_steps(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    """Return views of each time step, last first. Indexing in the loop would double its cost."""
    return list(zip(*sequences, strict=True))[::-1]


def _prepend_zero_step(d_h: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(d_h[:1]), d_h])


def _compute_weight_gradients(d_gates: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    d_gates = d_gates.flatten(0, 1)
    return d_gates.T @ h[:-1].flatten(0, 1), d_gates.sum(0)


class HalfPrecisionRegion:
    """The casts around one float16 call of a layer. In the backward pass, the gradient is scaled
    to a maximum of 1 where it enters the region, and scaled back where it leaves.

    Unlike a loss scale, this keeps no state, skips no step and never reads the device.
    """

    gradient_peak: Tensor

    def cast_inputs(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Return the float32 `tensors` as float16."""
        return tuple(_ToHalf.apply(self, tensor) for tensor in tensors)

    def cast_outputs(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Return the float16 `tensors` as float32."""
        return _FromHalf.apply(self, *tensors)


class _ToHalf(Function):
    @staticmethod
    def forward(ctx: Any, region: HalfPrecisionRegion, tensor: Tensor) -> Tensor:
        ctx.region = region
        return tensor.half()

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        # An overflow is left to gradient clipping. An upstream NaN persists through the peak.
        return None, d_outputs[0].nan_to_num() * ctx.region.gradient_peak


class _FromHalf(Function):
    @staticmethod
    def forward(ctx: Any, region: HalfPrecisionRegion, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.region = region
        ctx.set_materialize_grads(False)
        return tuple(tensor.float() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        peaks = [torch.linalg.vector_norm(d, torch.inf) for d in d_outputs if d is not None]
        # Shape [1] and not a scalar, so that its product with float16 is float32.
        peak = reduce(torch.maximum, peaks).clamp(min=MIN_GRADIENT_PEAK)[None]
        ctx.region.gradient_peak = peak
        return None, *(
            None if d is None else torch.div(d, peak, out=torch.empty_like(d, dtype=torch.float16))
            for d in d_outputs
        )
