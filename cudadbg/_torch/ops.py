"""The table of guarded ops. docs/guards.md lists the same ones, and a test compares the two."""

from typing import NamedTuple

from . import ranges, rules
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
    Guard("index", ranges.subscripts, "index.Tensor index.Tensor_out", on_host=True),
    Guard("index_put", ranges.assigned_subscripts, "index_put _index_put_impl_", on_host=True),
    Guard("index_select", ranges.slices, "index_select index_select.out"),
    Guard("index_select", ranges.sparse_slices, "index_select", key="SparseCUDA"),
    Guard("embedding", ranges.embedding, "embedding", above_autograd=True),
    Guard("embedding_renorm", ranges.renormed_rows, "embedding_renorm_"),
    Guard("gather", ranges.gather, "gather gather.out"),
    Guard(
        "scatter",
        ranges.scatter,
        "scatter.src scatter.value scatter.reduce scatter.value_reduce "
        "scatter_.src scatter_.value scatter_.reduce scatter_.value_reduce "
        "scatter.src_out scatter.value_out scatter.reduce_out scatter.value_reduce_out",
    ),
    Guard("scatter_add", ranges.scatter_reduce, "scatter_add scatter_add_ scatter_add.out"),
    Guard(
        "scatter_reduce",
        ranges.scatter_reduce,
        "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out",
    ),
    Guard("index_add", ranges.written_slices, "index_add index_add_ index_add.out"),
    Guard("index_reduce", ranges.slices, "index_reduce index_reduce_ index_reduce.out"),
    Guard("index_copy", ranges.written_slices, "index_copy index_copy_ index_copy.out"),
    Guard(
        "index_fill",
        ranges.filled_slices,
        "index_fill.int_Scalar index_fill.int_Tensor index_fill_.int_Scalar index_fill_.int_Tensor",
    ),
    Guard("take", ranges.elements, "take take.out"),
    Guard("put", ranges.elements, "put put_"),
    Guard("masked_scatter", rules.enough_source, "masked_scatter_"),
    Guard(
        "nll_loss",
        ranges.targets,
        "nll_loss_forward nll_loss_forward.output nll_loss_backward nll_loss_backward.grad_input",
    ),
    Guard(
        "nll_loss2d",
        ranges.pixel_targets,
        "nll_loss2d_forward nll_loss2d_forward.output "
        "nll_loss2d_backward nll_loss2d_backward.grad_input",
    ),
    Guard(
        "binary_cross_entropy",
        ranges.probabilities,
        "binary_cross_entropy binary_cross_entropy.out",
    ),
    Guard(
        "multi_margin_loss",
        ranges.targets,
        "multi_margin_loss multi_margin_loss.out "
        "multi_margin_loss_backward multi_margin_loss_backward.grad_input",
        above_autograd=True,
    ),
    Guard(
        "multilabel_margin_loss",
        rules.label_lists,
        "multilabel_margin_loss_forward multilabel_margin_loss_forward.output "
        "multilabel_margin_loss_backward multilabel_margin_loss_backward.grad_input",
        above_autograd=True,
    ),
    Guard(
        "ctc_loss",
        rules.transcripts,
        "_ctc_loss _ctc_loss.Tensor _ctc_loss_backward _ctc_loss_backward.Tensor "
        "_cudnn_ctc_loss _cudnn_ctc_loss.Tensor",
        on_host=True,
    ),
    Guard(
        "embedding_bag",
        rules.bags,
        "_embedding_bag _embedding_bag_forward_only",
        above_autograd=True,
    ),
    Guard("max_unpool2d", ranges.unpooled, "max_unpool2d max_unpool2d.out"),
    Guard("max_unpool3d", ranges.unpooled, "max_unpool3d max_unpool3d.out"),
    Guard("repeat_interleave", rules.repeats_fill_output, "repeat_interleave.Tensor"),
    Guard("segment_reduce", rules.segments, "segment_reduce", above_autograd=True),
    Guard(
        "fractional_max_pool2d_backward",
        ranges.pooled,
        "fractional_max_pool2d_backward fractional_max_pool2d_backward.grad_input",
    ),
    Guard(
        "fractional_max_pool3d_backward",
        ranges.pooled,
        "fractional_max_pool3d_backward fractional_max_pool3d_backward.grad_input",
    ),
    Guard("multinomial", rules.distributions, "multinomial multinomial.out"),
    Guard(
        "bernoulli",
        ranges.chances,
        "bernoulli bernoulli.Tensor bernoulli_.Tensor bernoulli.out",
        on_host=True,
    ),
    Guard("poisson", ranges.rates, "poisson"),
    Guard(
        "normal",
        ranges.deviations,
        "normal.Tensor_Tensor normal.float_Tensor normal.Tensor_Tensor_out normal.float_Tensor_out",
        since=(2, 14),  # a host error before
    ),
)
