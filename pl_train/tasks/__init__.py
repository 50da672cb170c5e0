"""Ready-made models and data modules. Each is plain Lightning, and imports its extra only when it is built."""

from pl_train.tasks.characters import CharText
from pl_train.tasks.classifier import ImageClassifier
from pl_train.tasks.gpt import CharGPT
from pl_train.tasks.images import ImageFolder

__all__ = ["CharGPT", "CharText", "ImageClassifier", "ImageFolder"]
