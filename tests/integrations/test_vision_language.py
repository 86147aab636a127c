"""Vision-language models, whose images change in size and in number from batch to batch."""

import copy

import pytest
import torch
import transformers as hf
from step.test_device_memory import calls, limited, no_earlier_optimizers, steps  # noqa: F401
from support import peak_of, some_of, warnings_in

pytestmark = pytest.mark.slow
IMAGE, START, END = 1001, 1003, 1004
# Each image's patches, down and across.
BATCHES = [
    *([(16, 16)], [(24, 20)], [(8, 28), (12, 12)], [(28, 24)], [(4, 4)]),
    *([(20, 26)], [(10, 6), (6, 6), (14, 18)], [(26, 26)], [(2, 4)], [(18, 30)]),
]
TEXT = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 0, "eos_token_id": 1}
TEXT |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
WIDE = {"hidden_size": 64, "intermediate_size": 256, "out_hidden_size": 64}
VISION = {
    "Qwen2VL": {"embed_dim": 64, "hidden_size": 64},
    "Qwen2_5_VL": WIDE | {"fullatt_block_indexes": [1]},
    "Qwen3VL": WIDE | {"deepstack_visual_indexes": [0]},
}


def model_of(family):
    config = getattr(hf, f"{family}Config")(
        text_config=TEXT | {"head_dim": 32},
        vision_config=VISION[family] | {"depth": 2, "num_heads": 2, "patch_size": 2},
        **{"image_token_id": IMAGE, "video_token_id": 1002},
        **{"vision_start_token_id": START, "vision_end_token_id": END},
    )
    model = getattr(hf, f"{family}ForConditionalGeneration")(config).train()
    model.gradient_checkpointing_enable()
    return model


def step(model, number):
    torch.manual_seed(number)
    grids = torch.tensor([(1, *grid) for grid in BATCHES[number]])
    images = [x for count in grids.prod(1) for x in (START, *[IMAGE] * (count // 4), END)]
    ids = torch.cat([torch.tensor(images), torch.randint(1000, (40 + number,))])[None]
    model.zero_grad()
    loss = model(
        **{"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False},
        mm_token_type_ids=(ids == IMAGE).int(),
        labels=ids.where(ids < IMAGE, -100),
        pixel_values=torch.randn(int(grids.prod(1).sum()), 24),
        image_grid_thw=grids,
    ).loss
    loss.backward()
    return [loss.item(), *(x.grad.norm().item() for x in model.parameters())]


@pytest.mark.parametrize("family", some_of([*VISION], 0))
def test_changing_images_take_few_graphs_at_checkpointings_peak(family, limited, caplog):  # noqa: F811
    model = model_of(family)
    wanted = [step(model, number) for number in range(len(BATCHES))]
    twin = copy.deepcopy(model)
    model.zero_grad(), twin.zero_grad()
    room = max(peak_of(lambda x=x: (step(twin, x), twin.zero_grad())) for x in (3, 7))
    limit, graphs = limited(room), []
    counts = torch._dynamo.utils.counters["stats"]
    counts.clear()
    for number, theirs in enumerate(wanted):
        assert step(model, number) == pytest.approx(theirs, rel=1e-4, abs=1e-7)
        graphs.append(counts["unique_graphs"])
    assert 0 < graphs[4] == graphs[-1] <= 10
    assert steps()["peak_bytes"].max() <= limit
    assert {"checkpoint", "eager"} <= {*calls()["row"]}
    assert not warnings_in(caplog)
