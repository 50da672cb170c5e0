"""Load each folder where neither pl-train nor bitsandbytes can be imported, and save its logits beside it."""

import json
import sys
from pathlib import Path

sys.modules["pl_train"] = sys.modules["bitsandbytes"] = None

import torch  # noqa: E402
import transformers  # noqa: E402

IDS = torch.arange(96).view(12, 8) * 7 % 47 + 3

for folder in map(Path, sys.argv[1:]):
    if (folder / "adapter_config.json").exists():
        import peft

        model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), folder)
    else:
        (name,) = json.loads((folder / "config.json").read_text())["architectures"]
        model, found = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
        assert not any(found.values()), found
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    torch.save(model.eval()(input_ids=IDS, labels=IDS).logits, f"{folder}.pt")
