"""`transformers serve`, with kvfold in each model that it loads. It needs `pip install "transformers[serving]"`.

    python examples/serve.py HuggingFaceTB/SmolLM2-135M-Instruct --port 8000

The arguments are those of `transformers serve`. Its --continuous-batching and --compile bring caches of their own,
and so run without kvfold.
"""

from typing import Any
from weakref import WeakKeyDictionary

import typer
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

import kvfold

switches: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # weak, since the server unloads idle models


class SwitchedModels(model_manager.ModelManager):
    def load_model_and_processor(self, *args: Any, **options: Any) -> tuple[Any, Any]:
        model, processor = super().load_model_and_processor(*args, **options)
        if model not in switches:
            prefix_cache = None if model.config.is_encoder_decoder else "2GB"
            switches[model] = kvfold.enable(model, "int4", prefix_cache=prefix_cache)
        return model, processor


model_manager.ModelManager = SwitchedModels  # the server has no option for this

if __name__ == "__main__":
    typer.run(Serve)
