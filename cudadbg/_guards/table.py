"""The table of guarded ops. docs/guards.md lists the same ones, and a test compares the two."""

from typing import NamedTuple

from . import derived_rules, range_rules
from .demands import Rule


class Guard(NamedTuple):
    op: str  # CheckError.op
    rule: Rule
    overloads: str
    # Backward reads the saved operand with no assert to stop it. A substitute must therefore go
    # in above autograd, or backward would get the bad original and write out of bounds.
    above_autograd: bool = False
    key: str = "CUDA"
    on_host: bool = False  # the operand may be a CPU tensor
    since: tuple[int, int] = (2, 9)


# An op that is missing here but calls one that is listed needs no row. Some are listed all the
# same (embedding, index_put, put), as the inner op would see a reshaped operand, or would seem to
# write into the user's tensor.
GUARDS = (
    Guard("index", range_rules.subscripts, "index.Tensor index.Tensor_out", on_host=True),
    Guard("index_put", range_rules.assigned_subscripts, "index_put _index_put_impl_", on_host=True),
    Guard("index_select", range_rules.slices, "index_select index_select.out"),
    Guard("index_select", range_rules.sparse_slices, "index_select", key="SparseCUDA"),
    Guard("embedding", range_rules.embedding, "embedding", above_autograd=True),
    Guard("embedding_renorm", range_rules.renormed_rows, "embedding_renorm_"),
    Guard("gather", range_rules.gather, "gather gather.out"),
    Guard(
        "scatter",
        range_rules.scatter,
        "scatter.src scatter.value scatter.reduce scatter.value_reduce "
        "scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce "
        "scatter.src_out scatter.value_out scatter.reduce_out scatter.value_reduce_out",
    ),
    Guard("scatter_add", range_rules.scatter_reduce, "scatter_add scatter_add_ scatter_add.out"),
    Guard(
        "scatter_reduce",
        range_rules.scatter_reduce,
        "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out",
    ),
    Guard("index_add", range_rules.written_slices, "index_add index_add_ index_add.out"),
    Guard("index_reduce", range_rules.slices, "index_reduce index_reduce_ index_reduce.out"),
    Guard("index_copy", range_rules.written_slices, "index_copy index_copy_ index_copy.out"),
    Guard(
        "index_fill",
        range_rules.filled_slices,
        "index_fill.int_Scalar index_fill.int_Tensor index_fill_.int_Scalar index_fill_.int_Tensor",
    ),
    Guard("take", range_rules.elements, "take take.out"),
    Guard("put", range_rules.elements, "put put_"),
    Guard("masked_scatter", derived_rules.enough_source, "masked_scatter_"),
    Guard(
        "nll_loss",
        range_rules.targets,
        "nll_loss_forward nll_loss_forward.output nll_loss_backward nll_loss_backward.grad_input",
    ),
    Guard(
        "nll_loss2d",
        range_rules.pixel_targets,
        "nll_loss2d_forward nll_loss2d_forward.output "
        "nll_loss2d_backward nll_loss2d_backward.grad_input",
    ),
    Guard(
        "binary_cross_entropy",
        range_rules.probabilities,
        "binary_cross_entropy binary_cross_entropy.out",
    ),
    Guard(
        "multi_margin_loss",
        range_rules.targets,
        "multi_margin_loss multi_margin_loss.out "
        "multi_margin_loss_backward multi_margin_loss_backward.grad_input",
        above_autograd=True,
    ),
    Guard(
        "multilabel_margin_loss",
        derived_rules.label_lists,
        "multilabel_margin_loss_forward multilabel_margin_loss_forward.output "
        "multilabel_margin_loss_backward multilabel_margin_loss_backward.grad_input",
        above_autograd=True,
    ),
    Guard(
        "ctc_loss",
        derived_rules.transcripts,
        "_ctc_loss _ctc_loss.Tensor _ctc_loss_backward _ctc_loss_backward.Tensor "
        "_cudnn_ctc_loss _cudnn_ctc_loss.Tensor",
        on_host=True,
    ),
    Guard(
        "embedding_bag",
        derived_rules.bags,
        "_embedding_bag _embedding_bag_forward_only",
        above_autograd=True,
    ),
    Guard("max_unpool2d", range_rules.unpooled, "max_unpool2d max_unpool2d.out"),
    Guard("max_unpool3d", range_rules.unpooled, "max_unpool3d max_unpool3d.out"),
    Guard("repeat_interleave", derived_rules.repeats_fill_output, "repeat_interleave.Tensor"),
    Guard("segment_reduce", derived_rules.segments, "segment_reduce", above_autograd=True),
    Guard(
        "fractional_max_pool2d_backward",
        range_rules.pooled,
        "fractional_max_pool2d_backward fractional_max_pool2d_backward.grad_input",
    ),
    Guard(
        "fractional_max_pool3d_backward",
        range_rules.pooled,
        "fractional_max_pool3d_backward fractional_max_pool3d_backward.grad_input",
    ),
    Guard("multinomial", derived_rules.distributions, "multinomial multinomial.out"),
    Guard(
        "bernoulli",
        range_rules.chances,
        "bernoulli bernoulli.Tensor bernoulli_.Tensor bernoulli.out",
        on_host=True,
    ),
    Guard("poisson", range_rules.rates, "poisson"),
    Guard(
        "normal",
        range_rules.deviations,
        "normal.Tensor_Tensor normal.float_Tensor normal.Tensor_Tensor_out normal.float_Tensor_out",
        since=(2, 14),  # a host error before
    ),
)
