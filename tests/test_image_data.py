"""Images as data holds them and people save them, and where they go in a prompt."""

import base64
import io
import json
import threading
from datetime import datetime
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pytest

import umbel
from tests.test_images import ROWS, A, B, asked, keys_for, records_of, typed
from tests.vision import FAMILIES, tiny_vlm
from umbel import InputError
from umbel.data.encoding import Encoder
from umbel.data.formatting import PromptFormatter
from umbel.data.image_files import ImageReader
from umbel.data.image_processor import ImageProcessor
from umbel.data.image_rows import RowImages
from umbel.images import _ALIVE, images_in

pytestmark = pytest.mark.filterwarnings("ignore")
READER = ImageReader(10**6, fetches=False)


def file_of(picture, kind="PNG", **options):
    picture.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def seen(value):
    return np.asarray(READER.read(value, "row 1").pixels()).astype(int)


def encoded(family, row):
    model, own = tiny_vlm(family)
    processor = ImageProcessor(lambda: own, model.config.image_token_id, {})
    images = RowImages(processor, READER, ())
    encoder = Encoder(own.tokenizer, "auto", {}, datetime.now(), images=images)
    return encoder.encode_row(PromptFormatter(None, None, [*row]), row, "row 1"), processor


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ids_are_the_processors_and_collapse_to_the_templates(family):
    blocks = [{"type": "text", "text": "One:\n"}, {"type": "image"}, {"type": "image"}]
    rows = [*ROWS, {"prompt": [{"role": "user", "content": blocks}], "images": [A, B]}]
    for row, messages in zip(rows, [*map(typed, ROWS), asked("One:\n", A, B)], strict=True):
        prompt, processor = encoded(family, row)
        own = processor.processor
        template = partial(own.apply_chat_template, messages, add_generation_prompt=True)
        assert [*map(int, prompt.ids)] == [*map(int, template(tokenize=True)[0])]
        assert processor.collapsed(prompt.ids) == own.tokenizer(template())["input_ids"]


def test_ids_tell_images_apart_and_know_one_in_any_form():
    Path("a.png").write_bytes(data := file_of(A))
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    forms = (
        "a.png",
        Path("a.png"),
        data,
        {"bytes": data, "path": None},
        url,
        np.asarray(A),
        "['a.png']",
    )
    first, other = (encoded("idefics3", {"prompt": "a", "image": each})[0].ids for each in (A, B))
    assert first != other and [*map(int, first)] == [*map(int, other)]
    assert sorted([first, other]) == sorted([other, first])
    for form in forms:
        assert encoded("idefics3", {"prompt": "a", "image": form})[0].ids == first


def test_the_models_own_token_in_the_text_says_where_the_image_goes():
    found = encoded("idefics3", {"prompt": "See <image> now.", "image": A})[0]
    assert found.ids == encoded("idefics3", {"prompt": asked("See ", A, " now.")})[0].ids


def test_a_phone_photo_is_turned_upright():
    (exif := PIL.Image.Exif())[0x0112] = 6
    on_its_side = A.transpose(PIL.Image.Transpose.ROTATE_90)
    assert (seen(file_of(on_its_side, exif=exif)) == np.asarray(A)).all()


def test_every_mode_reads_as_a_person_sees_it():
    grey = A.convert("L")
    sixteen = PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for value in (file_of(grey), file_of(sixteen), file_of(grey.convert("LA"))):
        assert (seen(value) == np.asarray(grey)[..., None]).all()
    assert (seen(file_of(A.quantize(16), "GIF")) == np.asarray(A)).all()
    assert abs(seen(file_of(A.convert("CMYK"), "JPEG", quality=100)) - np.asarray(A)).mean() < 2
    assert (seen(file_of(PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0)))) == 255).all()
    assert (seen(file_of(PIL.Image.new("P", (4, 4), "black"), transparency=0)) == 255).all()


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "dataset"])
def test_a_file_of_rows_finds_its_images_and_its_log_only_names_them(kind):
    Path("data/img").mkdir(parents=True)
    A.save("data/img/a b.png")
    rows = datasets.Dataset.from_list([{"prompt": "a", "image": A}, {"prompt": "b", "image": None}])
    rows.to_parquet("data/rows.parquet")
    Path("data/rows.csv").write_text("Prompt,Image \r\na,img\\a b.png\r\nb,\r\n")
    lines = [{"prompt": "a", "images": ["img/a b.png"]}, {"prompt": "b"}]
    Path("data/rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    keys = keys_for("idefics3", ROWS[:2])
    keys["data"]["train"] = rows if kind == "dataset" else f"data/rows.{kind}"
    (record,) = records_of(keys)
    assert [[each.pixels() for each in images_in(g.prompt.ids)] for g in record.groups] == [[A], []]
    log = Path("run/completions.jsonl").read_text()
    assert images_in(record.groups[0].prompt.ids)[0].digest in log
    assert "0x" not in log and "PNG" not in log


def test_images_are_held_only_while_their_prompts_are():
    alive = []

    def counting(completion):
        alive.append(len(_ALIVE))
        return len(set(completion))

    for number in range(40):
        PIL.Image.new("RGB", (8, 8), (number, 0, 0)).save(f"{number}.png")
    rows = [{"prompt": "a", "image": f"{number}.png"} for number in range(40)]
    keys = keys_for("idefics3", rows) | {"rewards": [counting], "steps": 10}
    umbel.train(keys, sampling={"prompts": 4, "max_tokens": 2})
    assert max(alive) - alive[0] <= 8  # of 40


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, r"data.train\[0\]: there is no image file 'gone.png'"),
        ({"image": b"<html>"}, r"data.train\[0\]: cannot read the image: it is in no format"),
        ({"image": file_of(A)[:-60]}, r"data.train\[0\]: cannot read the image"),
        ({"image": PIL.Image.new("1", (9000, 9000))}, r"81,000,000 pixels, over data.max_image_"),
        ({"image": 3}, "3 is no image"),
        ({"image": "http://127.0.0.1:9/a.png"}, "set data.image_urls = true"),
        ({"photo": A}, r'rename = \{ "photo" = "image" \}'),
        ({"prompt": "<image><image>", "image": A}, "not once for each image"),
        (
            {"prompt": [{"type": "image"}], "images": [A, B]},
            "1 place for an image, but .* 2 images",
        ),
        ({"prompt": "⟦image 0123456789abcdef⟧"}, "a log holds no images"),
    ],
)
def test_a_row_that_cannot_be_shown_is_refused_with_its_place(row, message):
    with pytest.raises(InputError, match=message):
        umbel.train(keys_for("idefics3", [{"prompt": "a"} | row]))


def test_what_only_a_model_of_images_can_take_is_refused_for_another(settings):
    with pytest.raises(InputError, match="the model reads only text"):
        umbel.train(settings | {"data": {"train": [{"prompt": asked(A)}]}})
    with pytest.raises(InputError, match=r"model.train_vision: the model reads no images"):
        umbel.train(settings | {"model": {"path": settings["model"], "train_vision": True}})
    with pytest.raises(InputError, match="Did you mean 'do_image_splitting'"):
        umbel.train(keys_for("idefics3", processor_options={"do_image_spliting": False}))


def test_a_url_is_fetched_if_the_config_allows_it():
    A.save("a.png")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        reader, url = ImageReader(10**6, fetches=True), f"http://127.0.0.1:{server.server_port}"
        try:
            assert reader.read(f"{url}/a.png", "row 1").pixels() == A
            with pytest.raises(InputError, match=r"row 1: cannot read .*404"):
                reader.read(f"{url}/b.png", "row 1")
        finally:
            server.shutdown()
