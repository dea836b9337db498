"""The ops of `tf.nn`."""

from __future__ import annotations

from typing import Callable

from din_parallel.graph import dims, ops
from din_parallel.graph.dims import Dim, Shape
from din_parallel.graph.signatures.signature import Axes, Rules, Signature, all_but, labels, rank
from din_parallel.graph.subgraph import Node
from din_parallel.graph.values import Info, Unknown, shape_of, value_of


def _channel_axis(node: Node) -> int:
    return 1 if node.attr("data_format", "").startswith("NC") else -1


def _bias_add(node: Node, x: Info, bias: Info) -> Signature:
    axes = all_but(x, [_channel_axis(node)])
    return Signature([axes], [axes])


def _bias_add_grad(node: Node, x: Info) -> Signature:
    axis = _channel_axis(node)
    return Signature([all_but(x, [axis])], [[shape_of(x)[axis]]], reduction="Sum")


def _softmax(node: Node, x: Info) -> Signature:
    axes = all_but(x, [-1])
    return Signature([axes], [axes])


def _cross_entropy(node: Node, logits: Info, targets: Info) -> Signature:
    axes = _rows(shape_of(logits))
    if 1 in (shape_of(logits)[0], shape_of(targets)[0]):
        raise Unknown
    return Signature([axes, _rows(shape_of(targets))], [["n"], axes])


def _top_k(node: Node, x: Info, k: Info) -> Signature:
    axes = labels(rank(x) - 1)
    return Signature([[*axes, None]], [[*axes, value_of(k)[0]]] * 2)


def _rows(shape: Shape) -> Axes:
    return ["n", *shape[1:]]


def _images(count: int) -> Axes:
    return ["n", *[None] * (count - 1)]


def _pooling(images: int, sizes_at: int | None = None, like: int | None = None) -> Callable:
    """An op on `images` batches of images. It returns one shaped as input `like`, if given."""

    def rule(node: Node, *inputs: Info) -> Signature:
        if any(node.attr(name, [1])[0] != 1 for name in ("ksize", "strides")):
            raise Unknown
        if sizes_at is not None:
            axes = _rows(value_of(inputs[sizes_at]))
            return Signature([(), _images(len(axes))], [axes], sizes={sizes_at: axes})
        operands = [_rows(shape_of(info)) for info in inputs[:images]]
        return Signature(operands, [_images(rank(inputs[0])) if like is None else operands[like]])

    return rule


def _resize(node: Node, x: Info, size: Info) -> Signature:
    return Signature([_images(4)], [["n", *value_of(size), shape_of(x)[-1]]])


def _fused_norm(node: Node, x: Info, *others: Info) -> Signature:
    """Only its shape. `rules` knows how to split it, and its gradient."""
    return Signature([], [shape_of(x)])


def _lstm(inputs_are: str, results_are: str) -> Callable:
    """A fused LSTM. Its tensors have rows first (n) or second (t), or are weights (w)."""

    def rule(node: Node, *inputs: Info) -> Signature:
        def axes(kind: str, shape: Shape) -> Axes:
            at = "nt".find(kind)
            return shape if at < 0 else [*shape[:at], "n", *shape[at + 1 :]]

        first = int(inputs_are[0] == "w")
        x, state, _, *weights = map(shape_of, inputs[first : first + 8])
        work = [*x[:-1], *weights[0]]
        if node.op == "LSTMBlockCellGrad":  # It leaves its products to other ops.
            results, work = [state, (state[0], weights[0][1]), *weights[1:4]], []
        elif "Grad" in node.op:
            results, work = [x, state, state, *weights], [2, *work]
        else:
            results = [(*x[:-1], state[-1])] * len(results_are)
        return Signature(
            [axes(kind, shape_of(info)) for kind, info in zip(inputs_are, inputs)],
            [axes(kind, shape) for kind, shape in zip(results_are, results)],
            reduction="Sum",
            work=work,
        )

    return rule


def _work(node: Node, images: Shape, kernel: Shape) -> list[Dim]:
    """Multiplications of a convolution whose input has the shape `images`."""
    sizes = list(images)
    del sizes[_channel_axis(node)]
    if node.attr("padding") == "VALID":
        for axis, window in enumerate(kernel[:-2], start=1):
            size = sizes[axis]
            if isinstance(size, int) and isinstance(window, int):
                sizes[axis] = max(size - window + 1, 1)
    return [dims.ratio(dims.product(sizes), dims.product(node.attr("strides"))) or 0, *kernel]


def _convolution(node: Node, x: Info, kernel: Info) -> Signature:
    work = _work(node, shape_of(x), shape_of(kernel))
    return Signature([_rows(shape_of(x))], [_images(rank(x))], work=work)


def _backprop_input(node: Node, shape: Info, kernel: Info, gradient: Info) -> Signature:
    if len(value_of(shape)) != rank(gradient):
        raise Unknown
    axes = _rows(value_of(shape))
    work = _work(node, value_of(shape), shape_of(kernel))
    return Signature([(), (), _rows(shape_of(gradient))], [axes], sizes={0: axes}, work=work)


def _backprop_filter(node: Node, x: Info, kernel_shape: Info, gradient: Info) -> Signature:
    return Signature(
        [_rows(shape_of(x)), (), _rows(shape_of(gradient))],
        [value_of(kernel_shape)],
        reduction="Sum",
        work=_work(node, shape_of(x), value_of(kernel_shape)),
    )


CONVOLUTIONS: Rules = {
    "Conv2D": _convolution,
    "Conv2DBackpropFilter": _backprop_filter,
    "Conv2DBackpropInput": _backprop_input,
    "Conv3D": _convolution,
    "Conv3DBackpropFilterV2": _backprop_filter,
    "Conv3DBackpropInputV2": _backprop_input,
    "DepthwiseConv2dNative": _convolution,
    "DepthwiseConv2dNativeBackpropFilter": _backprop_filter,
    "DepthwiseConv2dNativeBackpropInput": _backprop_input,
}

RECURRENT: Rules = {
    "BlockLSTM": _lstm("wtnnwwwww", "ttttttt"),
    "BlockLSTMGrad": _lstm("wtnnwwwwwttttttttt", "tnnwwwww"),
    "LSTMBlockCell": _lstm("nnnwwwww", "nnnnnnn"),
    "LSTMBlockCellGrad": _lstm("nnnwwwwwnnnnnnnn", "nnwww"),
}

RULES: Rules = {
    **CONVOLUTIONS,
    **RECURRENT,
    **dict.fromkeys(ops.FUSED_NORMS | ops.FUSED_NORM_GRADIENTS, _fused_norm),
    **dict.fromkeys(["ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor"], _resize),
    **dict.fromkeys(["ResizeBicubicGrad", "ResizeBilinearGrad"], _pooling(2, like=1)),
    **dict.fromkeys(["DepthToSpace", "ExtractImagePatches", "SpaceToDepth"], _pooling(1)),
    "MaxPoolGradGrad": _pooling(3, like=1),
    "ResizeNearestNeighborGrad": _resize,
    **dict.fromkeys(["AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"], _pooling(1)),
    **dict.fromkeys(["AvgPoolGrad", "AvgPool3DGrad"], _pooling(1, sizes_at=0)),
    **dict.fromkeys(["LRNGrad", "MaxPool3DGrad", "MaxPoolGrad"], _pooling(3, like=0)),
    **dict.fromkeys(["LogSoftmax", "Softmax"], _softmax),
    **dict.fromkeys(["InTopK", "InTopKV2"], lambda *_: Signature([_images(2), ["n"]], [["n"]])),
    "BiasAdd": _bias_add,
    "BiasAddGrad": _bias_add_grad,
    "LRN": _pooling(1, like=0),
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "TopKV2": _top_k,
}
