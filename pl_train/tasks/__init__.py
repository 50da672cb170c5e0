"""Ready-made models and data modules. Each is plain Lightning, and imports its extra only when it is built."""

from pl_train.tasks.causal_lm import CausalLM
from pl_train.tasks.characters import CharText
from pl_train.tasks.classifier import ImageClassifier
from pl_train.tasks.gan import ImageGAN
from pl_train.tasks.gpt import CharGPT
from pl_train.tasks.images import ImageFolder
from pl_train.tasks.text_and_images import TextImageGPT
from pl_train.tasks.tokens import TokenText

__all__ = ["CausalLM", "CharGPT", "CharText", "ImageClassifier", "ImageFolder", "ImageGAN", "TextImageGPT", "TokenText"]
