"""Healthy runs of public architectures raise nothing under trace_nan=True."""

import contextlib
import os

import pytest

import cudadbg
from support.errors import failure

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
MODELS = {
    "GPT2LMHeadModel": SIZES | TEXT,
    "LlamaForCausalLM": SIZES | TEXT | {"intermediate_size": 32},
    "BertForMaskedLM": SIZES | TEXT | {"intermediate_size": 32},
    "T5ForConditionalGeneration": SIZES | TEXT | {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 1},
    "ViTForImageClassification": SIZES | {"intermediate_size": 32, "image_size": 32},
    "ResNetForImageClassification": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
}
# The tests train each model in one precision. Set this for both.
IS_FULL = bool(os.environ.get("CUDADBG_TRACE_ALL_MODELS"))
CASES = [
    (name, amp) for n, name in enumerate(MODELS) for amp in (False, True) if IS_FULL or n % 2 == amp
]


def build(name):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name], decoder_start_token_id=0))


def batch_for(name):
    if "Image" in name:
        return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
    ids, mask = torch.randint(2, 32, (2, 5)), torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize(("name", "amp"), CASES)
def test_a_healthy_model_raises_nothing(name, amp):
    with cudadbg.watch(trace_nan=True):
        model = build(name).cuda()
        batch = {key: value.cuda() for key, value in batch_for(name).items()}
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler(init_scale=2.0**30, backoff_factor=2**-25, enabled=amp)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda") if amp else contextlib.nullcontext():
                loss = model(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.state
        assert scaler.get_scale() == (32 if amp else 1)  # the first step overflowed
        del batch["labels"]
        with torch.inference_mode():
            if model.eval().can_generate():
                model.generate(**batch, do_sample=True, max_new_tokens=2)
            else:
                assert model(**batch).logits.isfinite().all()


def test_an_overflow_in_generate_names_the_layer():
    model = build("LlamaForCausalLM").eval()
    for weight in model.model.layers[1].mlp.parameters():
        weight.data *= 1000
    model, ids = model.to("cuda", torch.float16), torch.tensor([[5, 6, 7]]).cuda()

    def run():
        with cudadbg.watch(trace_nan=True):
            model.generate(ids, max_new_tokens=2)

    error = failure(cudadbg.CheckError, run)
    assert error.born_in.startswith("model.layers.1.mlp")
    assert "float16 overflow" in str(error)


@pytest.mark.filterwarnings("ignore:.*(Average precision|positive samples)")
def test_a_metric_may_have_a_class_with_no_samples():
    metrics = pytest.importorskip("torchmetrics.functional.classification")
    scores, target = torch.rand(3, 4).cuda(), torch.tensor([0, 1, 1]).cuda()
    with cudadbg.watch(trace_nan=True):
        assert metrics.multiclass_average_precision(scores, target, 4).isfinite()
        metrics.multiclass_average_precision(scores, target, 4, average=None).sum()
        assert failure(cudadbg.CheckError, cudadbg.flush).op == "div"
