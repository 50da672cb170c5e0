"""Open run/'s checkpoint where neither pl-train nor bitsandbytes can be imported, and print a checksum."""

import sys

sys.modules["pl_train"] = sys.modules["bitsandbytes"] = None
sys.path.insert(0, ".")

import toy  # noqa: E402

print(toy.Net.load_from_checkpoint("run/checkpoints/last.ckpt", weights_only=True).head.weight.sum().item())
