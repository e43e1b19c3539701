"""Training steps that are written once, for every back end."""

from kgrad.trainers.chunked_head import ChunkedHead
from kgrad.trainers.model_trainer import ModelTrainer
from kgrad.trainers.multi_task import MultiTask
from kgrad.trainers.sharpness_aware import SharpnessAware
from kgrad.trainers.trainer import Trainer

__all__ = ["ChunkedHead", "ModelTrainer", "MultiTask", "SharpnessAware", "Trainer"]
