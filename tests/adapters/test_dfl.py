import pytest
import torch

from sarprune.adapters.dfl import DflDetector, assign, pairwise_iou
from sarprune.adapters.ultralytics import load_checkpoint
from sarprune.card import ModelCard
from sarprune.data.simulate import simulate
from sarprune.detectors.boxes import iou
from sarprune.training.detection import DetectionTask
from sarprune.training.loop import Trainer, train
from sarprune.training.recipe import Recipe

EMPTY = [-1, 0, 0, 1, 1]
HEAD = DflDetector(ModelCard(family="ultralytics", classes=["a", "b"], imgsz=64, chip_size=64, head="dfl"))


def random_maps(seed=0, batch=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(batch, 66, side, side, generator=generator) for side in (8, 4, 2)]


def fitted(objective):
    maps = [raw.requires_grad_() for raw in random_maps()]
    optimizer = torch.optim.Adam(maps, 0.3)
    for _ in range(120):
        optimizer.zero_grad()
        objective(maps).backward()
        optimizer.step()
    return maps


def test_the_loss_leads_to_the_labelled_boxes_and_classes():
    targets = torch.tensor([[[0, 5, 6, 30, 21], [1, 35, 30, 60, 62], EMPTY]]).float()
    boxes, scores = HEAD.decode(fitted(lambda maps: HEAD.loss(maps, targets)))
    for label in (0, 1):
        sure = scores[0, :, label] > 0.5
        assert sure.any()
        assert iou(boxes[0, sure], targets[0, label, 1:]).min() > 0.8


def test_the_loss_is_close_to_ultralytics_own(original, checkpoint, ultralytics_settings):
    """Not equal: Ultralytics ranks cells by CIoU where the paper uses IoU."""
    model, images = original(), torch.rand(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    for boxes, classes in zip(model.model[-1].cv2, model.model[-1].cv3, strict=True):
        boxes[-1].bias.data = -(torch.arange(16.0).repeat(4) - 2.5).abs()
        classes[-1].bias.data.fill_(-3)
    adapted, model.args = load_checkpoint(checkpoint(model)), ultralytics_settings
    ships = torch.tensor([[10, 14, 50, 41], [30, 21, 90, 70]]).float()
    batch = {
        "img": images,
        "batch_idx": torch.arange(2.0),
        "cls": torch.zeros(2, 1),
        "bboxes": torch.cat([(ships[:, :2] + ships[:, 2:]) / 2, ships[:, 2:] - ships[:, :2]], 1) / 96,
    }
    ours = adapted.loss(adapted(images), torch.cat([batch["cls"], ships], 1)[:, None])
    assert ours.item() == pytest.approx(model.loss(batch)[0].sum().item() / 2, rel=0.05)


def test_empty_slots_change_nothing_and_empty_images_are_finite():
    maps, ship = random_maps(), [1, 8, 8, 40, 30]
    alone, padded, empty = (
        HEAD.loss(maps, torch.tensor([rows]).float()) for rows in ([ship], [EMPTY, ship, EMPTY], [EMPTY])
    )
    assert alone.item() == pytest.approx(padded.item())
    assert empty.isfinite()


def test_a_ship_between_the_cells_gets_one_and_a_cell_learns_one_ship():
    maps = random_maps()
    targets = torch.tensor([[[0, 5, 5, 10, 10], [0, 20, 20, 60, 60], [0, 22, 18, 58, 63]]]).float()
    indices, quality = assign(*HEAD.decode(maps), HEAD.cells(maps), targets)
    assert (quality > 0).any(2).all()
    learners = indices[quality > 0]
    assert len(learners) == len(learners.unique())


def test_pairwise_iou_equals_the_plain_one():
    low = torch.rand(2, 9, 2) * 20
    boxes = torch.cat([low, low + torch.rand(2, 9, 2) * 20], -1)
    torch.testing.assert_close(pairwise_iou(boxes[:, :3], boxes), iou(boxes[:, :3, None], boxes[:, None]))


def test_distilling_leads_to_the_teacher():
    teacher = random_maps(1)
    assert HEAD.distill(teacher, teacher).abs() < 1e-3
    student = fitted(lambda maps: HEAD.distill(maps, teacher))
    (boxes, scores), (wanted_boxes, wanted_scores) = HEAD.decode(student), HEAD.decode(teacher)
    assert iou(boxes, wanted_boxes).mean() > 0.95
    assert (scores - wanted_scores).abs().max() < 0.05


def test_nothing_depends_on_values_as_a_cuda_graph_requires():
    """Meta tensors have shapes but no values, so reading one, or mixing in a host tensor, fails."""
    maps = [raw.to("meta").half().requires_grad_() for raw in random_maps(batch=2)]
    loss = HEAD.loss(maps, torch.empty(2, 64, 5, device="meta")) + HEAD.distill(maps, maps)
    loss.backward()
    assert loss.dtype == torch.float32
    assert HEAD.decode(maps)[0].shape == (2, 84, 4)


@pytest.mark.gpu
def test_training_with_a_teacher_runs_as_a_cuda_graph(original, checkpoint, tmp_path):
    path, samples = (
        checkpoint(original()),
        simulate(tmp_path / "data", train=8, test=2, size=64).split("train"),
    )
    task = DetectionTask(load_checkpoint(path), samples, samples, batch=8, device=torch.device("cuda"))
    trainer = Trainer(load_checkpoint(path), task, Recipe(steps=40), teacher=task.detector, validations=1)
    train("Training", trainer)
    assert trainer.replay.graphs
    assert trainer.history[-1]["loss"] < trainer.history[0]["loss"]
