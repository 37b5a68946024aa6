"""Ultralytics' YOLOv5u, YOLOv8 and YOLO11 detectors. Ultralytics itself is imported when one is built."""

from sarprune.adapters.ultralytics.checkpoint import load_checkpoint

__all__ = ["load_checkpoint"]
