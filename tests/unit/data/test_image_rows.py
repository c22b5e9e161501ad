"""Rows with images, in each tool's shape, read with no model."""

import base64
import io
import json
import os
import random
import struct
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support import tiny
from support.images import drawn
from support.rows import warnings_of
from trainwright.backend import InputError
from trainwright.backend.data.images import checked_size, decode_image
from trainwright.backend.data.rows import DataError
from trainwright.webui.server.uploads import keep_upload


def encoded(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


WIDE, TALL = encoded(drawn(0, (40, 20))), encoded(drawn(1, (10, 30)), "JPEG")
BASE64 = base64.b64encode(WIDE).decode()
URI = f"data:image/png;base64,{BASE64}"
PART, TEXT = {"type": "image"}, {"type": "text", "text": "What?"}
FIRST, BETWEEN = (
    "user: [image 40×20]What?\nassistant: ⟦Red.⟧\n",
    "user: [image 40×20] or [image 10×30]\nassistant: ⟦Red.⟧\n",
)
OR = {"type": "text", "text": " or "}


def chat(content, reply="Red.", **fields):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": reply}]} | fields


def with_turn_keys(content, **keys):
    request, reply = chat(content)["messages"]
    return {"messages": [request | keys, reply]}


def sharegpt(text, **fields):
    return {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Red."}]} | fields


@pytest.fixture
def read(workspace, saved, tmp_path):
    saved("set/wide.png", WIDE)
    saved("set/in/tall one.jpg", TALL)

    def read(*rows, overrides=(), kind="jsonl"):
        file = tmp_path / f"set/rows.{kind}"
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), file)
        else:
            tiny.write_jsonl(file, rows)
        return workspace.data(file, overrides, whole=True)

    return read


def shown(report, sequence=0):
    return "".join(f"⟦{each.text}⟧" if each.learned else each.text for each in report.preview[sequence].pieces)


SHAPES = {
    "trl": (chat([PART, TEXT], images=["wide.png"]), FIRST),
    "trl, one image": (chat([PART | {"text": None, "index": 0}, TEXT], image="wide.png"), FIRST),
    "trl, no marker": (chat("What?", images=["wide.png"]), FIRST),
    "trl, by index": (chat([PART | {"index": 1}, OR, PART | {"index": 0}], images=["in/tall one.jpg", URI]), BETWEEN),
    "prompt and completion": ({"prompt": "What?", "completion": "Red.", "image": "wide.png"}, FIRST),
    "alpaca": ({"instruction": "<image>What?", "input": "", "output": "Red.", "images": ["wide.png"]}, FIRST),
    "llama-factory": (sharegpt("<image> or <image>", images=["wide.png", "in/tall one.jpg"]), BETWEEN),
    "llava": (sharegpt("<image>What?", id="7", image="./wide.png"), FIRST),
    "openai": (chat([{"type": "image_url", "image_url": {"url": URI, "detail": "high"}}, TEXT]), FIRST),
    "openai responses": (chat([{"type": "input_image", "image_url": URI}, TEXT | {"type": "input_text"}]), FIRST),
    "anthropic": (
        chat([PART | {"source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT]),
        FIRST,
    ),
    "axolotl": (chat([PART | {"base64": BASE64}, OR, PART | {"path": "in\\tall one.jpg"}]), BETWEEN),
    "qwen": (chat([{"image": "wide.png"}, {"text": " or "}, PART | {"image": "file://in/tall%20one.jpg"}]), BETWEEN),
    "own and listed": (chat([PART | {"url": "wide.png"}, OR, PART], images=["in/tall one.jpg"]), BETWEEN),
    "indices from 1": (chat([PART | {"index": 2}, OR, PART | {"index": 1}], images=["in/tall one.jpg", URI]), BETWEEN),
    "named in another order than listed": (
        chat([PART | {"url": "wide.png"}, OR, PART | {"url": "tall one.jpg"}], images=["in/tall one.jpg", "wide.png"]),
        BETWEEN,
    ),
    "downloaded": (chat([PART | {"url": "https://example.invalid/7"}, TEXT], images=[URI]), FIRST),
    "ollama": (with_turn_keys("What?", images=[BASE64]), FIRST),
    "listed by the turn": (with_turn_keys("<image> or <image>", images=[URI, "in/tall one.jpg"]), BETWEEN),
    "bare base64": (chat("What?", image=BASE64), FIRST),
    "a list in a cell": (chat("<image> or <image>", images="['wide.png', 'in/tall one.jpg']"), BETWEEN),
    "image folder": ({"file_name": "wide.png", "question": "What?", "answer": "Red."}, FIRST),
    "whole chat as completion": (
        {"prompt": "What?", "completion": chat([PART, TEXT])["messages"], "images": ["wide.png"]},
        FIRST,
    ),
}


@pytest.mark.parametrize(("row", "expected"), SHAPES.values(), ids=SHAPES)
def test_each_shape_has_its_images_in_place_and_loses_nothing(read, row, expected):
    report = read(row, overrides=["data.eval_fraction=0"])
    assert (shown(report), report.rows_with_images, warnings_of(report)) == (expected, 1, "")


@pytest.mark.parametrize(
    "fields",
    [
        {"image": WIDE},
        {"images": [{"bytes": WIDE, "path": "gone.png"}]},
        {"image": {"bytes": None, "path": "wide.png"}},
    ],
)
def test_parquet_holds_bytes_or_paths(read, fields):
    report = read(chat([PART, TEXT], [TEXT | {"text": "Red."}], **fields), kind="parquet")
    assert shown(report) == FIRST
    assert "never shown" not in warnings_of(report)
    thumbnail = Image.open(io.BytesIO(base64.b64decode(report.preview[0].pieces[1].image.thumbnail.partition(",")[2])))
    assert np.abs(np.asarray(thumbnail, int) - np.asarray(Image.open(io.BytesIO(WIDE)), int)).mean() < 15


def test_both_sides_of_a_pair_have_the_prompts_image(read):
    report = read({"prompt": "What?", "chosen": "Red.", "rejected": "Blue.", "images": ["wide.png"]})
    assert [shown(report, side) for side in (0, 1)] == [FIRST, FIRST.replace("Red", "Blue")]


def test_a_pair_whose_sides_would_not_see_the_prompts_images_is_refused(read):
    with pytest.raises(InputError, match="the prompts would differ"):
        read({"prompt": "What?", "chosen": "This: <image>", "rejected": "Blue.", "images": ["wide.png"]})
    sides = {"chosen": chat("What?")["messages"], "rejected": chat("What?", "Blue.")["messages"]}
    with pytest.raises(InputError, match="which the chosen and rejected chats lack"):
        read({"prompt": chat([PART | {"url": "wide.png"}, TEXT])["messages"][:1]} | sides)


def test_a_marker_whose_image_was_not_found_is_said(read):
    row = chat("<image>What?", metadata={"file": "wide.png"})
    assert "line 1: a request begins or ends with <image>" in warnings_of(read(row))
    assert "<image>" not in warnings_of(read(chat("Is <image> a tag?")))
    assert read(row, overrides=["data.columns.images=metadata.file"]).rows_with_images == 1


def test_rows_of_text_are_not_taken_for_rows_with_images(read):
    found = warnings_of(read(chat("What?", file_name="s3://files/a.pdf", source={"detail": "It is red " * 3})))
    assert '"source.detail" are never shown' in found
    assert read(chat("Why?", image={"bytes": None, "path": None}), chat("?", image="wide.png")).rows_with_images == 1


def test_an_uploaded_file_cannot_show_an_image_of_this_machine(read, workspace, tmp_path):
    read(chat("What?", image=str(tmp_path / "set/wide.png")))  # Its tokens are now in the cache.
    upload = keep_upload(tmp_path / "set/rows.jsonl", workspace.runs_dir)
    (tmp_path / "link.jsonl").symlink_to(upload)
    for data, whole in ((upload, True), (upload, False), (upload.parents[1], True), (tmp_path / "link.jsonl", True)):
        with pytest.raises(InputError, match="lies outside the archive, upload"):
            workspace.data(data, whole=whole)
    tiny.write_jsonl(upload, [chat("What?", image=URI)])
    assert shown(workspace.data(upload)) == FIRST


def test_a_column_is_named_or_turned_off_and_either_is_said(read):
    row = chat("<image>\nWhat?", photo="wide.png")
    (warning,) = [each for each in read(row).warnings if "never shown" in each.message]
    assert shown(read(row, overrides=warning.fix)) == FIRST.replace("]", "]\n")
    for each in (row, chat([PART | {"url": "https://example.invalid/a.png"}, TEXT]), chat("What?", image="gone.png")):
        report = read(each, overrides=["data.columns.images=none"])
        assert shown(report) == "user: What?\nassistant: ⟦Red.⟧\n"
        assert "the images are left out" in warnings_of(report)


def test_a_field_called_image_may_hold_none_and_a_marker_may_be_text(read):
    report = read(chat("What?", image="python:3.11-slim", file_name="setup.py"))
    assert report.rows_with_images == 0
    assert 'any images in "image" are never shown' in warnings_of(report)
    assert "SVG's <image>?" in shown(read(chat("SVG's <image>?")))


def test_images_that_begin_after_the_first_rows_are_found(read):
    assert read(*[chat(f"Is it {number}?") for number in range(201)], chat("?", image="wide.png")).rows_with_images == 1


def _bomb():
    def chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    return WIDE[:8] + chunk(b"IHDR", struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)) + chunk(b"IDAT", b"")


BAD_ROWS = {
    '"gone.png" does not exist': chat("?", images=["wide.png", "gone.png"]),
    '"cut.png" is cut short': chat("?", images=["cut.png"]),
    '"cut.jpg" is cut short': chat("?", images=["cut.jpg"]),
    '"rows.jsonl" is not an image': chat("?", images=["rows.jsonl"]),
    '"pipe.png" is not a file': chat("?", images=["pipe.png"]),
    "too many to unpack safely": chat("?", images=["bomb.png"]),
    "embedded null": chat("?", images=["a\0.png"]),
    '"https://example.invalid/a.png" is an address': chat("?", images=["https://me:pw@example.invalid/a.png?key=1"]),
    "its image 1 is not an image": chat([PART | {"url": "data:image/png;base64,AAAA"}]),
    '2 image markers to fill, but "images" has 1 image': chat("<image><image>", images=["wide.png"]),
    '1 image marker to fill, but "images" has 2 images': chat([PART], images=["wide.png", "wide.png"]),
    '1 image marker to fill, but "images" has 0 images': chat("<image>"),
    "2 image markers for 1 image": with_turn_keys("<image><image>", image="wide.png"),
    "holds 7, not the path": chat("?", images=[7]),
    '"video", and only text and images': chat([{"type": "video", "path": "a.mp4"}]),
}


@pytest.mark.parametrize(("words", "row"), BAD_ROWS.items(), ids=BAD_ROWS)
def test_a_bad_image_is_named_by_its_row_or_skipped(read, saved, tmp_path, words, row):
    saved("set/cut.png", WIDE[: len(WIDE) // 2])
    saved("set/cut.jpg", encoded(drawn(2, (200, 200)), "JPEG")[:-400])
    saved("set/bomb.png", _bomb())
    os.mkfifo(tmp_path / "set/pipe.png")
    with pytest.raises(InputError) as refused:
        read(chat("What?", images=["wide.png"]), row)
    (problem,) = refused.value.problems
    assert problem.message.startswith("rows.jsonl, line 2: ")
    assert words in problem.message
    report = read(chat("What?", images=["wide.png"]), row, overrides=problem.fix)
    assert (report.rows_skipped, report.rows_with_images) == (1, 1)


def test_another_task_refuses_images_even_when_bad_rows_are_skipped(read):
    rows = [chat("Why?", label=False), chat("What?", label=True, images=["wide.png"])]
    with pytest.raises(InputError, match="line 2: it has images, which kto does not take") as refused:
        read(*rows, overrides=["data.skip_bad_rows=true"])
    assert read(*rows, overrides=refused.value.problems[0].fix).rows == 2


def test_rows_differ_by_their_images_bytes_and_not_by_their_names(read, saved):
    saved("set/copy.png", WIDE)
    names = ("wide.png", "in/tall one.jpg", "copy.png", URI)
    assert read(*(chat("What?", image=name) for name in names)).duplicates == 2


def test_the_cache_follows_the_images_and_the_cap(read, saved, workspace, tmp_path):
    row, skipping = chat("What?", image="wide.png"), ["data.skip_bad_rows=true"]
    assert shown(read(row)) == shown(workspace.data(tmp_path / "set/rows.jsonl")) == FIRST
    saved("set/wide.png", TALL)
    assert "10×30" in shown(workspace.data(tmp_path / "set/rows.jsonl"))
    assert "10×30" in shown(read(row))
    assert "5×15" in shown(read(row, overrides=["data.max_image_pixels=75"]))
    assert read(row, chat("?", image="later.png"), overrides=skipping).rows_skipped == 1
    saved("set/later.png", WIDE)
    assert read(row, chat("?", image="later.png"), overrides=skipping).rows_skipped == 0


def test_a_folder_names_the_images_that_no_row_uses(read, workspace, tmp_path):
    with pytest.raises(InputError, match="holds images, but no rows"):
        workspace.data(tmp_path / "set")
    read(chat("What?", image="wide.png"))
    found = warnings_of(workspace.data(tmp_path / "set", ["data.eval_fraction=0"]))
    assert found.startswith("data.train: set holds 1 image that no row uses, such as tall one.jpg.")
    assert "passed over" not in found


def _pixels(data, cap=10**6):
    return np.asarray(decode_image(data, cap)).tolist()


def test_an_image_is_decoded_as_a_viewer_shows_it():
    red, blue, white = [255, 0, 0], [0, 0, 255], [255, 255, 255]
    pair = Image.fromarray(np.array([[red, blue]], np.uint8))
    (exif := Image.Exif())[0x0112] = 6  # The camera was turned a quarter.
    assert _pixels(encoded(pair, exif=exif)) == [[red], [blue]]
    assert _pixels(encoded(pair.convert("P"), "GIF")) == _pixels(encoded(pair.convert("CMYK"), "TIFF")) == [[red, blue]]
    assert _pixels(encoded(Image.fromarray(np.array([[[*red, 0], [*blue, 255]]], np.uint8)))) == [[white, blue]]
    palette = pair.convert("P")
    assert _pixels(encoded(palette, transparency=palette.getpixel((0, 0)))) == [[white, blue]]
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert _pixels(encoded(deep)) == [[[0] * 3, [100] * 3, white]]


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 5000), st.integers(1, 8), st.booleans())
def test_a_capped_image_fits_and_keeps_its_proportions(width, height, cap, orientation, is_jpeg):
    (exif := Image.Exif())[0x0112] = orientation
    data = encoded(Image.new("RGB", (width, height)), "JPEG" if is_jpeg else "PNG", exif=exif)
    width, height = (height, width) if orientation > 4 else (width, height)
    size = decode_image(data, cap).size
    assert size == checked_size(data, cap)
    assert size[0] * size[1] <= cap
    scale = min(1, (cap / (width * height)) ** 0.5)
    assert min(size) == 1 or (abs(size[0] - width * scale) <= 1 and abs(size[1] - height * scale) <= 1)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_damaged_bytes_are_refused_before_launch_or_can_be_trained_on(kind):
    rng, whole = random.Random(kind), encoded(drawn(3, (24, 16)), kind)
    for _ in range(40):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(len(whole))])] or b"?")
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            size = checked_size(bytes(data), 300)
        except DataError:
            continue
        assert decode_image(bytes(data), 300).size == size


def test_the_report_is_json(read):
    image = json.loads(read(chat("What?", image="wide.png")).model_dump_json())["preview"][0]["pieces"][1]["image"]
    assert (image["width"], image["height"], image["tokens"]) == (40, 20, None)
