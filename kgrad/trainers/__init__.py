"""Training steps that are written once, for every back end."""

from kgrad.trainers.trainer import Trainer

__all__ = ["Trainer"]
