"""What the arguments of the retired frameworks' operators mean."""

from __future__ import annotations

from fastnorm._ops import docstrings

# Names that mean the same, their type, and their meaning.
ENTRIES = [
    ("data input X", "array", "The values to normalize, of any kind that fastnorm takes."),
    ("ograd output_grad dY", "array", "The gradient of the output."),
    ("gamma scale", "array", "Multiplies each channel."),
    ("beta bias", "array", "Added to each channel."),
    ("mean saved_mean", "array", "The mean, as described above."),
    ("var", "array", "The variance or its stand-in, as described above."),
    ("std", "array", "The forward call's ``sqrt(variance + eps)``."),
    (
        "saved_var saved_inv_stdev inv_std",
        "array",
        "The forward call's ``1 / sqrt(variance + epsilon)``.",
    ),
    ("moving_mean moving_var", "array", "A running statistic for each channel."),
    ("sums sumsq dscale_sum dbias_sum", "array, optional", "A total over all shards."),
    ("min_data max_data", "float or array", "One end of the range that `data` stands for."),
    (
        "min_calib_range max_calib_range",
        "float",
        "One end of the range that the output stands for.",
    ),
    ("eps epsilon", "float", "Keeps the divisor from 0."),
    ("momentum", "float", "The old value's share in a running statistic."),
    ("axis", "int", "The axis of the channels."),
    ("order", '{"NCHW", "NHWC"}', "Whether the channels are axis 1 or the last."),
    ("axes reduction_axes", "sequence of int", "The axes that a statistic spans."),
    ("across_channels", "bool", "Whether a statistic spans axis 1 too."),
    ("is_train", "bool", "Use the batch's statistics, unless `use_global_stats`."),
    ("is_test use_global_stats", "bool", "Use the running statistics."),
    ("fix_gamma", "bool", "Take `gamma` to be 1."),
    ("unbiased", "bool", "Apply Bessel's correction to the running variance."),
    ("output_mean_var", "bool", "Whether the forward call returns its statistics too."),
    ("num_outputs", "int", "How many outputs to return, from 1 to 3."),
    ("num_batches", "int", "How many equal shards there are."),
    ("cudnn_off", "bool", "Has no effect."),
    ("dtype", "type, optional", "float32 or float64, for the sums."),
    ("out", "array, optional", "Receives the output."),
    (
        "grad_req",
        '{"write", "add", "null"}',
        "One for all gradients, or one for each, in order or by name.",
    ),
    ("grads", "sequence or mapping, optional", "The gradients' buffers, likewise."),
]
GLOSSARY = docstrings.PARAMETERS | {
    name: f"{kind}\n    {meaning}" for names, kind, meaning in ENTRIES for name in names.split()
}


def documented(function: docstrings.Function) -> docstrings.Function:
    return docstrings.documented(function, GLOSSARY)
