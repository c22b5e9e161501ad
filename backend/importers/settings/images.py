"""Images and the vision tower."""

from trainwright.backend.importers.draft import Draft, Entry

_LLAMAFACTORY_PIXELS = 768 * 768
_MOST_SIDE = 4096
_LLAMAFACTORY_SETTINGS = {"image_do_pan_and_scan": "do_pan_and_scan", "crop_to_patches": "crop_to_patches"}


def carry_llamafactory(root: Entry, draft: Draft, has_images: bool) -> None:
    pixels = root.first("image_max_pixels", "image_resolution")
    area = pixels.whole(1)
    if area and area <= _MOST_SIDE and not root["image_max_pixels"].given:
        area *= area
        draft.note(pixels.name, "was read as the length of a side, as LLaMA-Factory did up to 0.9.0.")
    draft.set("data.max_image_pixels", area, pixels, default=_LLAMAFACTORY_PIXELS if has_images else None)
    tower, projector = root["freeze_vision_tower"], root["freeze_multi_modal_projector"]
    trains_tower, trains_projector = (entry.switch() is False for entry in (tower, projector))
    if tower.given:
        draft.set("model.train_vision", trains_tower, tower)
    if trains_tower == trains_projector:
        projector.use()
    else:
        why = f"the projector is {'trained' if trains_tower else 'frozen'} with the tower, as model.train_vision says."
        projector.drop(why)
        draft.note("freeze_multi_modal_projector", why)
    language = root["freeze_language_model"]
    draft.lose_unless(not language.switch(), language, "has no counterpart: the language model is always trained.")
    draft.lose(root["image_min_pixels"], "has no counterpart: small images reach the model's processor as they are.")
    draft.lose(root["media_dir"], "has no counterpart: image paths are relative to their data file. Link them there.")
    switches = {ours: root[name] for name, ours in _LLAMAFACTORY_SETTINGS.items()}
    if settings := {name: True for name, entry in switches.items() if entry.switch()}:
        draft.set("model.processor_kwargs", settings, *switches.values())
    for entry in switches.values():
        entry.use()


def carry_axolotl(root: Entry, draft: Draft) -> None:
    settings, side, frozen = root["processor_kwargs"], root["image_size"], root["freeze_mm_modules"]
    if settings.given and not isinstance(settings.value, dict):
        raise settings.wrong("a mapping of names to values")
    draft.set("model.processor_kwargs", settings.value or None, *settings.walk())
    if side.given:
        sides = side.value if isinstance(side.value, list) else [side.whole(1) or 0] * 2
        if len(sides) != 2 or not all(type(each) is int and each > 0 for each in sides):
            raise side.wrong("a size in pixels, or a width and a height")
        draft.set("data.max_image_pixels", sides[0] * sides[1], side)
        draft.note(side.name, "became a cap on the area. Images keep their proportions, and are never enlarged.")
    if frozen.switch() is not None:
        draft.set("model.train_vision", not frozen.switch(), frozen)
    elif root["processor_type"].given and draft.get("lora.targets") in (None, "all-linear"):
        draft.note("model.train_vision", "is off, so the vision tower stays frozen. Axolotl would train it too.")
