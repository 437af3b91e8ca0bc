"""The command line."""

import argparse
import importlib
import json
import sys
from pathlib import Path

import torch
import transformers

import libmoe

from . import adapters, experts, formats, layer, offload, quantised, routing, serving, sharing
from .report import draw_chart, markdown
from .timing import Row
from .workload import MODELS

TWO_MODELS = ["qwen3-30b", "gpt-oss-20b"]
SERVED = [*TWO_MODELS, "deepseek-v3-tp8"]
TRAINED = [name for name in MODELS if not name.endswith("tp8")]

# Each table, and the models that it has by default. Short calls come before long ones have lowered
# the card's clock.
TABLES = {
    "decode": (experts.decode, TWO_MODELS),
    "routing": (routing.routing, [""]),
    "serve": (serving.serve, SERVED),
    "nearby": (serving.nearby, SERVED),
    "quantised": (quantised.quantised, TWO_MODELS),
    "formats": (formats.formats, SERVED),
    "train": (experts.train, TRAINED),
    "forward": (experts.forward, TRAINED),
    "memory": (experts.memory, TRAINED),
    "variants": (experts.variants, ["gpt-oss-test", *TWO_MODELS, "fine-7b"]),
    "adapters": (adapters.adapters, TWO_MODELS),
    "sweep": (experts.sweep, ["qwen3-30b"]),
    "layer": (layer.layer, ["gpt-oss-test"]),
    "shared": (sharing.shared, TWO_MODELS),
    "offload": (offload.offload, ["qwen3-30b"]),
}
ON_REQUEST = {"shared", "offload"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tools/compare",
        description="Times libmoe on a GPU beside its peers, and prints Markdown tables.\n"
        "`tools/compare cpu` does so on the CPU, and `tools/compare model` times whole steps.\n"
        "If installed, vLLM 0.35 joins `serve`, and SonicMoE 0.1.2 joins `train` and `memory`.",
        epilog="\n".join(f"  {name:10}{table.__doc__}" for name, (table, _) in TABLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="by default, not the last two")
    parser.add_argument("--model", action="append", choices=MODELS, help="may be repeated")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--chart", help="draw the train table into this SVG file")
    options = parser.parse_args()
    options.tables = options.tables or [name for name in TABLES if name not in ON_REQUEST]
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table {unknown.pop()}")
    if options.chart and "train" not in options.tables:
        parser.error("--chart needs the train table")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return options


def main() -> None:
    if sys.argv[1:2] in (["cpu"], ["model"]):  # imported only now, as one needs PEFT
        importlib.import_module(f"{__package__}.{sys.argv[1]}").main(sys.argv[2:])
        return
    options = parse()
    torch.manual_seed(0)
    # Waking autograd's own thread can take longer than a short backward does on the GPU.
    torch.autograd.set_multithreading_enabled(False)
    device = torch.cuda.get_device_name()
    print(
        f"{device}, libmoe {libmoe.__version__}, PyTorch {torch.__version__}, "
        f"transformers {transformers.__version__}"
    )
    results: dict[str, list[Row]] = {}
    for name in options.tables:
        table, models = TABLES[name]
        results[name] = [
            {"model": model, **row} if model else row
            for model in (options.model if options.model and models[0] else models)
            for row in table(model, not options.no_compile)
        ]
        print(f"\n{table.__doc__}\n\n{markdown(results[name])}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    if options.chart:
        draw_chart(results["train"], device, options.chart)
