"""What a failure on NaN or infinity says of where it was born, and what it does not blame."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudadbg
from cudadbg import check_finite
from support import versions

pytestmark = [pytest.mark.gpu, versions.needs_guards]


@pytest.fixture(autouse=True)
def watching():
    torch.manual_seed(0)
    with cudadbg.watch():
        yield


class Log(nn.Module):
    def __init__(self, shift=-9):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        return (x + self.shift).log()


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.Linear(4, 1)).cuda()


def data():
    return torch.randn(6, 4).cuda()


def fails():
    return pytest.raises(cudadbg.CheckError)


def source(caught):
    return caught.value.born_at.frame.source


def facts(caught):
    return caught.value.born_at, caught.value.born_in


def suggests_the_trace(caught):
    text = str(caught.value)
    return "watch(trace_nan=True)" in text and "cudadbg run --trace-nan" in text


def test_a_guard_names_the_op_and_which_of_two_like_modules_ran_it():
    model = mlp(Log(9), nn.Linear(4, 4), Log())
    with fails() as caught:
        F.binary_cross_entropy(model(data()).sigmoid(), torch.ones(6, 1).cuda())
    assert (source(caught), caught.value.born_in) == ("return (x + self.shift).log()", "3")
    assert "born in log, in module 3" in str(caught.value) and "Hint" not in str(caught.value)
    assert not suggests_the_trace(caught) and "float16" not in str(caught.value)
    assert caught.value.to_dict()["born_at"]["lineno"] == caught.value.born_at.lineno


def test_a_detached_loss_or_its_number_leads_back_to_the_graph():
    model = mlp(Log())
    loss = model(data()).sum()
    with fails() as detached:
        check_finite(loss.detach())
    with fails() as number:
        check_finite(loss.item())
    assert detached.value.born_in == number.value.born_in == "1"


def test_a_number_that_is_added_on_the_line_before_is_cleared():
    hidden = mlp()(data()) - 100
    root = hidden.sqrt()
    del hidden
    with fails() as caught:
        check_finite(root)
    assert source(caught) == "root = hidden.sqrt()"


def test_a_tensor_that_is_added_on_the_line_before_stays_in_the_window():
    hidden = mlp()(data()) + torch.full((6, 1), math.nan).cuda()
    root = hidden.sqrt()
    del hidden
    with fails() as caught:
        check_finite(root)
    assert caught.value.born_at is None and suggests_the_trace(caught)
    assert "between an addition at" in str(caught.value) and "and sqrt at" in str(caught.value)


def test_a_line_that_only_takes_it_in_is_not_where_it_was_born():
    noise = [torch.zeros(1).cuda().div(0)]
    with fails() as caught:
        check_finite((mlp()(data()) + noise.pop()).sum())
    assert facts(caught) == (None, None) and "first shows in" in str(caught.value)


def test_a_log_of_0_is_not_taken_for_the_mask_that_follows_it():
    logs = (mlp()(data()) * 0).log()
    logs = logs.masked_fill(torch.arange(6).cuda().view(6, 1) > 3, 0)
    with fails() as caught:
        check_finite(logs)
    assert "born in log" in str(caught.value)


def test_the_infinity_that_led_to_it_is_named():
    p = mlp()(data()) * 0
    logs = p.log()
    with fails() as caught:
        check_finite((p * logs).sum())
    assert source(caught) == "logs = p.log()" and "comes from an infinity" in str(caught.value)


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (lambda x: x.std(1), "taken over 1 value"),
        (lambda x: x[:0].mean(), "taken over 0 values"),
        (lambda x: (x - 9) ** 0.5, "to the power 0.5"),
        (lambda x: (x + 9).acos(), "acos of that is NaN"),
        (lambda x: x / (x * 0), "divides by 0"),
        (lambda x: F.cross_entropy(x, torch.full((6,), -100).cuda()), "Every target is ignore_"),
    ],
)
def test_the_reason_is_given(op, reason):
    with fails() as caught:
        check_finite(op(mlp()(data())))
    assert reason in str(caught.value) and "lambda x" in source(caught)


def test_a_mask_is_no_cause_but_a_softmax_of_nothing_else_is():
    hidden = torch.zeros(6, 4, dtype=torch.bool).cuda()
    hidden[2] = True
    scores = mlp()[0](data()).masked_fill(hidden, -math.inf)
    with fails() as caught:
        torch.multinomial(scores.softmax(-1), 1)
    assert "softmax" in source(caught) and "whole row masked" in str(caught.value)
    with fails() as caught:
        check_finite(scores)
    assert facts(caught) == (None, None) and "looks like a mask" in str(caught.value)


def test_a_branch_that_is_masked_out_is_no_cause():
    hidden = mlp()(data())
    kept = torch.where(hidden > 100, (hidden - 100).log(), 0.0)
    ratio = hidden / torch.zeros_like(hidden)
    with fails() as caught:
        check_finite((kept + ratio).sum())
    assert source(caught).startswith("ratio =")


def test_an_infinity_that_was_clamped_does_not_take_the_blame_alone():
    hidden = mlp()(data())
    clamped = (hidden * 0).log().clamp(min=-100) * 1
    result = (clamped.neg() - 200).sqrt()
    del clamped
    with fails() as caught:
        check_finite(result)
    assert caught.value.born_at is None and "and sqrt at" in str(caught.value)


def test_an_unused_row_of_a_table_is_no_cause():
    table = nn.Embedding(5, 4).cuda()
    table.weight.data[4] = math.nan
    with fails() as caught:
        check_finite(table(torch.tensor([0, 1]).cuda()).log().sum())
    assert ".log()" in source(caught) and "weights" not in str(caught.value)


def test_another_model_and_an_unused_field_are_no_cause():
    model, other = mlp(Log()), mlp()
    other[0].weight.data.fill_(math.nan)
    batch = {"x": data(), "notes": torch.full((6,), math.nan)}
    with torch.no_grad():
        result = other(batch["x"])
        result = model(batch["x"])
    with fails() as caught:
        check_finite(result)
    assert facts(caught) == (None, None) and suggests_the_trace(caught)
    assert "notes" not in str(caught.value) and "already" not in str(caught.value)
    assert 'result = model(batch["x"])' in str(caught.value)


def test_a_field_that_the_model_does_not_take_from_its_batch_is_no_cause():
    class Model(Log):
        def forward(self, batch):
            return super().forward(batch["x"]).sum()

    model, batch = Model(), {"x": data(), "notes": torch.full((6,), math.nan)}
    with fails() as caught:
        check_finite(model(batch))
    assert "notes" not in str(caught.value) and suggests_the_trace(caught)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_input_data(mode):
    model = mlp()
    x = torch.randn(6, 4)
    x[2, 1] = math.nan
    with fails() as caught, mode():
        check_finite(model(x.cuda()))
    assert "came in with the input data: x[2, 1] = nan" in str(caught.value)
    assert facts(caught) == (None, None) and not suggests_the_trace(caught)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("field", [0, 1])
def test_the_sample_is_named_and_not_one_whose_unused_field_is_bad(mode, field):
    model, fields = mlp(), [torch.randn(12, 4), torch.ones(12, 1), torch.ones(12)]
    fields[field][7, 0] = fields[2][6] = math.nan
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*fields), batch_size=3)
    with fails() as caught, mode():
        for x, y, _ in loader:
            scaled = (x.cuda() - 1) / 2
            loss = ((model(scaled) - y.cuda()) ** 2).mean()
            check_finite(loss)
    assert (caught.value.samples, caught.value.batch) == ((7,), (6, 7, 8))
    assert "with the input data" in str(caught.value) and not suggests_the_trace(caught)


def test_a_target_that_autograd_did_not_keep():
    y = torch.ones(6, 1)
    y[4] = math.nan
    with fails() as caught:
        check_finite(((mlp()(data()) - y.cuda()) ** 2).mean())
    assert "came in with the input data: y[4, 0] = nan" in str(caught.value)


def test_an_operand_that_was_computed_without_gradients_is_not_called_data():
    scores = torch.zeros(6, 1).cuda()
    gain = scores / scores.max()
    with fails() as caught:
        check_finite((mlp()(data()) * gain).mean())
    assert "gain = scores / scores.max()" in str(caught.value) and suggests_the_trace(caught)
    assert "input data" not in str(caught.value)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("path", ["0.weight", "2.bias", "3.running_var"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_ruined_weight_or_buffer(mode, path, is_frozen):
    model = mlp(nn.ReLU(), nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    model.get_submodule(path[0]).requires_grad_(not is_frozen)
    model.state_dict()[path].view(-1)[1] = math.nan
    with fails() as caught, mode():
        check_finite(model(data()))
    assert facts(caught) == (None, path) and "already NaN" in str(caught.value)
    assert suggests_the_trace(caught) == ("running" in path)  # nothing has trained it


def test_statistics_that_this_pass_has_ruined_are_no_cause():
    model = mlp(Log(), nn.BatchNorm1d(4))
    with fails() as caught, torch.no_grad():
        check_finite(model(data()))
    assert model[2].running_mean.isnan().all() and facts(caught) == (None, None)


def test_weights_are_the_cause_only_of_what_follows_the_step_that_ruined_them():
    model = mlp(Log())
    optimizer = torch.optim.Adam(model.parameters())
    loss = model(data()).square().sum()
    loss.backward()
    optimizer.step()
    with fails() as caught:
        check_finite(loss)
    assert facts(caught) == (None, None) and "may be a result" in str(caught.value)
    loss = model(data()).square().sum()
    with fails() as caught:
        check_finite(loss)
    assert facts(caught) == (None, "0.weight") and suggests_the_trace(caught)
    assert "state (Adam) is ruined too" in str(caught.value)


def test_an_overflow_under_autocast():
    model = mlp(nn.ReLU(), nn.Linear(4, 4), nn.LayerNorm(4))
    model[0].weight.data *= 1e3
    model[2].weight.data *= 1e4
    with fails() as caught, torch.autocast("cuda", torch.float16):
        check_finite(model(data()))
    assert caught.value.born_in == "2" and "This is a float16 overflow" in str(caught.value)
    x = data() * 1e6
    with fails() as caught, torch.autocast("cuda", torch.float16):
        check_finite(model(x))
    assert "too large: x holds" in str(caught.value) and "float16 overflow" in str(caught.value)


def test_float16_is_not_blamed_for_a_root():
    with fails() as caught:
        check_finite((mlp().half()(data().half()) - 9).sqrt())
    assert "born in sqrt" in str(caught.value) and "overflow" not in str(caught.value)


def test_a_gradient_goes_by_the_loss():
    model = mlp()
    loss = (model(data()) * 0).sqrt().sum()
    loss.backward()
    with fails() as caught:
        check_finite(model[0].weight.grad)
    assert "born in the backward pass" in str(caught.value) and "1.bias" in str(caught.value)
    assert suggests_the_trace(caught)
    loss = model(data()).sub(9).sqrt().sum()
    loss.backward()
    with fails() as caught:
        check_finite(nn.utils.clip_grad_norm_(model.parameters(), 1))
    assert "born in the forward pass" in str(caught.value)


def test_a_deferred_check_still_finds_the_weights():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    model[1].bias.data.fill_(math.nan)
    loss = check_finite(model(data()).sum(), defer=True)
    loss.backward()
    with fails() as caught:
        optimizer.step()
    assert facts(caught) == (None, "1.bias")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_is_a_window_and_is_not_run_again(use_reentrant):
    model, calls = mlp(Log()), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    result = checkpoint(model, data().requires_grad_(), use_reentrant=use_reentrant)
    with fails() as caught:
        check_finite(result)
    assert calls == [1] and caught.value.born_at is None and suggests_the_trace(caught)


@pytest.mark.slow
def test_compiled_code():
    model = mlp(Log())
    compiled = torch.compile(model, backend="aot_eager")
    with fails() as caught:
        check_finite(compiled(data()))
    assert caught.value.born_at is None and "born in compiled code" in str(caught.value)
    assert "TORCH_COMPILE_DISABLE=1" in str(caught.value)
    model[2].bias.data.fill_(math.nan)
    with fails() as caught:
        check_finite(compiled(data()))
    assert caught.value.born_in == "2.bias"


def test_an_index_that_was_cast_from_nan():
    model = mlp(Log())
    table, places = data(), model(data())
    with fails() as caught:
        table[places.long()]
    assert "cast to an integer, and places[0, 0] = nan" in str(caught.value)
    assert caught.value.born_in == "1"
    with fails() as caught:
        table[places.isnan().long() * 9]
    assert "NaN" not in str(caught.value)


def test_without_watch_there_is_no_line_but_the_op_and_its_neighbours():
    cudadbg.unwatch()
    model = mlp(Log())
    with fails() as caught:
        check_finite(model(data()))
    assert caught.value.born_at is None and "born in log" in str(caught.value)
    assert "after module 0 and before module 2" in str(caught.value)


def test_the_trace_is_not_suggested_for_ops_on_the_host():
    model = mlp(Log()).cpu()
    with fails() as caught, torch.no_grad():
        check_finite(model(torch.ones(4)))
    assert "weights of Sequential are finite" in str(caught.value)
    assert "trace_nan" not in str(caught.value)


def test_a_numpy_array_keeps_its_hint():
    model = mlp()
    model[0].weight.data.fill_(math.nan)
    with fails() as caught:
        check_finite(np.asarray(model(data()).tolist()))
    assert "Hint: NaN usually" in str(caught.value) and facts(caught) == (None, None)


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.slow
def test_generation_goes_by_the_cache_or_the_weights():
    model, prompt = llama(), torch.tensor([[5, 6, 7]]).cuda()
    for weight in model.model.layers[1].mlp.parameters():
        weight.data *= 400
    model.to("cuda", torch.float16)
    with fails() as caught:
        model.generate(prompt, do_sample=True, max_new_tokens=1)
    assert facts(caught) == (None, "model.layers") and suggests_the_trace(caught)
    assert "finite up to layer 1" in str(caught.value) and "bfloat16" in str(caught.value)
    model.lm_head.weight.data[3] = math.nan
    with fails() as caught:
        model.generate(prompt, do_sample=True, max_new_tokens=1)
    assert facts(caught) == (None, "lm_head.weight")


def test_a_cache_that_was_never_written_is_no_evidence():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(4, 4), Log(), nn.Linear(4, 4)])
            self.register_buffer("kv_cache", torch.full((3, 1, 8, 4), math.nan))

        def forward(self, x, cache):
            for layer in self.layers:
                x = layer(x)
            return x

    model, cache = Model().cuda(), [torch.zeros(1, 8, 4).cuda() for _ in range(3)]
    cache[2][0, 7, 1] = math.nan
    with fails() as caught, torch.no_grad():
        check_finite(model(data(), cache))
    assert facts(caught) == (None, None) and "cache" not in str(caught.value).partition("\n")[2]


def hooked(hook):
    model = mlp(nn.Linear(4, 4), nn.ReLU())
    model[1].register_forward_hook(lambda module, inputs, output: hook(output))
    return model


def write_nan(x):
    x[0, 0] = float("nan")


def fill_with(x, value=math.nan):
    return x.masked_fill(x == x.max(), value)


def times(x, factor=math.inf):
    return x * factor


def add_nan(x):
    return x + torch.nan


def choose_nan(x):
    return torch.where(x == x.max(), math.nan, x)


@pytest.mark.parametrize("hook", [write_nan, fill_with, times, add_nan, choose_nan])
def test_a_hook_that_puts_the_value_in_is_named_with_its_module(hook):
    model = hooked(hook)
    with fails() as caught:
        check_finite(model(data()).sum())
    assert (caught.value.born_at.function, caught.value.born_in) == (hook.__name__, "1")
    assert "input data" not in str(caught.value)


@pytest.mark.parametrize("maker", [nn.Linear(4, 4), nn.SiLU(), nn.LayerNorm(4)], ids=repr)
def test_a_write_that_autograd_cannot_see_accuses_no_op(maker):
    model = mlp(maker)
    model[1].register_forward_hook(lambda module, inputs, output: write_nan(output.data))
    with fails() as caught:
        check_finite(model(data()).sum())
    assert facts(caught) == (None, None) and "write in place" in str(caught.value)


def test_a_row_that_multihead_attention_masks_out_is_not_blamed_on_the_product():
    attention, x = nn.MultiheadAttention(4, 2).cuda(), data()
    with fails() as caught:
        check_finite(attention(x, x, x, key_padding_mask=torch.ones(6).bool().cuda())[0])
    assert "Is a whole row masked out?" in str(caught.value)


def test_weights_that_a_helper_has_ruined_since_are_not_blamed():
    model = mlp(Log())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def update(loss):
        loss.backward()
        optimizer.step()

    loss = model(data()).sum()
    update(loss)
    with fails() as caught:
        check_finite(loss)
    assert facts(caught) == (None, None) and "may be a result" in str(caught.value)


def test_a_step_can_ruin_weights_and_leave_the_state_finite():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    (model(data()).sum() * 0).backward()
    optimizer.step()
    with fails() as caught:
        check_finite(model(data()))
    assert "An earlier training step may have done this" in str(caught.value)


def test_a_cell_is_not_explained_by_what_the_notebook_around_it_holds(tmp_path):
    old, model = mlp(), mlp()
    old[0].weight.data[0, 0] = model[1].bias.data[0] = math.nan
    with torch.no_grad():
        variables = {"check_finite": check_finite, "model": model, "p": model(data())}
    variables["stale"] = list(old.parameters())
    del old, model
    (cell := tmp_path / "cell.py").write_text("check_finite(p)\n")
    with fails() as caught:
        exec(compile(cell.read_text(), str(cell), "exec"), variables)
    assert "1.bias[0] = nan. That is the cause, if" in str(caught.value)
    assert facts(caught) == (None, None)


def test_a_trainers_other_bad_samples_are_not_taken_for_the_batch():
    class Trainer:
        def __init__(self):
            self.model, self.train_dataset = mlp(), [torch.ones(4), torch.full((4,), math.nan)]

        def first_batch(self):
            return self.train_dataset[0].cuda() * math.inf

        def step(self):
            check_finite(self.model(self.first_batch()).sum())

    with fails() as caught:
        Trainer().step()
    assert "input data" in str(caught.value) and "train_dataset" not in str(caught.value)


def test_a_value_that_the_ranks_have_summed_may_be_another_ranks():
    class Group:
        def all_reduce(self, x):
            x += math.nan

    total = torch.ones(1).cuda()
    Group().all_reduce(total)
    with fails() as caught:
        check_finite(total)
    assert "another rank" in str(caught.value)


@pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss, F.binary_cross_entropy_with_logits])
def test_a_loss_over_no_elements_is_named(loss):
    chosen = mlp()(data())[:0]
    with fails() as caught:
        check_finite(loss(chosen, torch.zeros_like(chosen)) * 2)
    assert caught.value.born_at and "a mean over 0 values" in str(caught.value)


def test_a_norm_without_eps_is_named():
    model = mlp(nn.Dropout(1.0), nn.LayerNorm(4, eps=0))
    with fails() as caught:
        check_finite(model(data()))
    assert caught.value.born_in == "2"


def test_a_cast_that_fits_is_not_blamed_for_what_log_softmax_overflows():
    scores = torch.tensor([1.0, -1.0], device="cuda", requires_grad=True)
    with fails() as caught:
        check_finite((scores.sign() * 6e4).half().log_softmax(0))
    assert "log_softmax" in str(caught.value).partition("\n")[2].split("File")[0]
