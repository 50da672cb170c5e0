import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from PIL import Image

from pl_train.errors import ConfigError
from pl_train.tasks import ImageClassifier, ImageFolder, ImageGAN


def paint(root, colours, count=5):
    for colour in colours:
        (root / colour).mkdir(parents=True)
        for at in range(count):
            Image.new("RGB", (9 + at, 8), colour).save(root / colour / f"{at}.png")
    return root


def read(root):
    return {names[0]: images[0] for images, names in ImageFolder(root, size=8, batch_size=1).predict_dataloader()}


def test_every_way_to_save_a_picture_reads_the_same(tmp_path):
    grey = np.full((8, 8), 255, dtype=np.uint8)
    grey[:4, :2] = 100
    picture = Image.fromarray(grey)
    picture.convert("RGB").save(tmp_path / "plain.png")
    picture.save(tmp_path / "grey.PNG")
    picture.convert("CMYK").save(tmp_path / "cmyk.tif")
    picture.convert("RGB").quantize().save(tmp_path / "palette.gif")
    picture.save(tmp_path / "photo.JPG", quality=100)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    ink = np.where(grey < 255, grey, 0).astype(np.uint8)
    Image.fromarray(np.dstack([ink, (grey < 255) * np.uint8(255)])).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(ink).convert("P").save(tmp_path / "keyed.png", transparency=0)
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90).save(tmp_path / "sideways.png", exif=exif)
    (tmp_path / "__MACOSX").mkdir()
    for litter in (".DS_Store", "._plain.png", "Thumbs.db", "README.txt", "__MACOSX/plain.png"):
        (tmp_path / litter).write_text("not an image")

    images = read(tmp_path)
    assert len(images) == 9
    for name, image in images.items():
        assert torch.allclose(image, torch.from_numpy(grey).expand(3, 8, 8) / 255, atol=0.01), name


def test_a_broken_image_and_an_unknown_type_are_named(tmp_path):
    whole = (paint(tmp_path, ["red"]) / "red/0.png").read_bytes()
    (tmp_path / "red/cut.png").write_bytes(whole[:45])
    (tmp_path / "red/phone.heic").touch()
    with pytest.warns(match="phone.heic"), pytest.raises(ConfigError, match=r"cut\.png' cannot be read"):
        read(tmp_path)


def test_the_split_takes_from_each_class_whatever_the_seed(tmp_path):
    paint(tmp_path, ["blue", "red"], count=10)
    held_out = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        data = ImageFolder(tmp_path)
        held_out.append({item.name for item in data.val_dataloader().dataset.items})
    assert held_out[0] == held_out[1]
    assert next(iter(data.val_dataloader()))[1].tolist() == [0, 0, 1, 1]
    assert len(held_out[0] | {item.name for item in data.train_dataloader().dataset.items}) == 20
    assert len(data.train_dataloader().dataset) == 16


def test_train_val_and_test_folders_are_splits_not_classes(tmp_path):
    for split, count in {"train": 3, "Valid": 2, "test": 1}.items():
        paint(tmp_path / split, ["blue", "red"], count)
    data = ImageFolder(tmp_path)
    assert data.labels == {"classes": ["blue", "red"]}
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert [len(loader.dataset) for loader in loaders] == [6, 4, 2]


def test_a_checkpoint_brings_its_classes_to_other_folders(tmp_path, trainer):
    torch.manual_seed(0)
    fit, checkpoint = trainer(max_epochs=15), tmp_path / "model.ckpt"
    fit.fit(ImageClassifier(width=8), ImageFolder(paint(tmp_path / "all", ["blue", "green", "red"]), size=8))
    fit.save_checkpoint(checkpoint)

    reds = ImageFolder(paint(tmp_path / "some", ["red"]), size=8)
    (result,) = trainer().validate(ImageClassifier(width=8), reds, ckpt_path=checkpoint, verbose=False)
    assert result["val_accuracy"] == 1

    model = ImageClassifier.load_from_checkpoint(checkpoint, weights_only=True)
    unlabelled = ImageFolder(tmp_path / "all/green", size=8)
    (batch,) = trainer().predict(ImageClassifier(width=8), unlabelled, ckpt_path=checkpoint)
    assert (batch["image"][0], batch["label"]) == ("0.png", ["green"] * 5)
    with pytest.raises(ConfigError, match="in no class folder"):
        trainer().validate(model, unlabelled)
    with pytest.raises(ConfigError, match="not trained on: 'pink'"):
        trainer().validate(model, ImageFolder(paint(tmp_path / "new", ["pink"]), size=8))


def test_a_missing_or_empty_folder_is_refused(tmp_path):
    for path, message in [(None, "not set"), (tmp_path / "absent", "no folder"), (tmp_path, "no images")]:
        with pytest.raises(ConfigError, match=message):
            ImageFolder(path)


def test_a_backbone_gets_its_own_scaling_and_every_trainable_weight_a_gradient(tiny_dinov2):
    model, seen = ImageClassifier(tiny_dinov2), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.ones(1, 1, 28, 28)).sum().backward()
    assert seen[0][0, :, 0, 0].tolist() == pytest.approx([0.9 / 0.4, 0.8 / 0.5, 0.7 / 0.6])
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


def test_a_wrong_backbone_is_refused(tiny_gpt2, tmp_path):
    with pytest.raises(ConfigError, match="does not take images"):
        ImageClassifier(tiny_gpt2)
    with pytest.raises(ConfigError, match=r"model\.backbone: cannot load"):
        ImageClassifier(str(tmp_path))


def test_the_gan_nears_the_data_and_logs_a_grid(tmp_path, trainer):
    grids = []

    class Logger(CSVLogger):
        def log_image(self, key, images, step=None):
            grids.extend(images)

    torch.manual_seed(0)
    model, data = ImageGAN(channels=3, width=64), ImageFolder(paint(tmp_path / "red", ["red"]), size=8)
    (before,) = trainer().validate(model, data, verbose=False)
    fit = trainer(max_epochs=40, check_val_every_n_epoch=40, logger=Logger(tmp_path), log_every_n_steps=1)
    fit.fit(model, data)
    assert fit.callback_metrics["val_loss"] < before["val_loss"] / 2
    red, green, blue = np.asarray(grids[-1]).mean((0, 1))
    assert red > 2 * max(green, blue)
