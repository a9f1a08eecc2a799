"""`python open_export.py TOKENS.npy FOLDER...`: what transformers alone makes of each export."""

import json
import sys

import numpy as np
import torch

sys.modules["fsdp_trainer"] = None  # Importing it now fails, as if it were not installed.

import transformers  # noqa: E402


@torch.no_grad()
def examine(folder, tokens):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, notes = load(folder, trust_remote_code=True, output_loading_info=True)
    # Fractus reads a text of any length; the other reads rows of 16 tokens.
    rows = tokens[None] if model.config.model_type == "fractus" else tokens.unfold(0, 17, 16)
    options = {"max_new_tokens": 14, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    prompts = torch.stack((tokens[:9], tokens[20:29]))
    mask = torch.ones_like(prompts)
    mask[1, :4] = 0

    def greedy(text):
        """With neither a cache nor padding."""
        for _ in range(options["max_new_tokens"]):
            text = torch.cat((text, model(text[None]).logits[0, -1:].argmax(1)))
        return text[-options["max_new_tokens"] :].tolist()

    alone = model.generate(prompts[:1], attention_mask=mask[:1], **options)
    padded = model.generate(prompts, attention_mask=mask, **options)
    options |= {"num_beams": 3, "output_scores": True, "return_dict_in_generate": True}
    beams = model.generate(prompts[:1], attention_mask=mask[:1], **options)
    new = beams.sequences.masked_fill(torch.arange(23) < 9, -100)
    shifted = (
        model(prompts, attention_mask=mask).logits[1, -1] - model(prompts[1:, 4:]).logits[0, -1]
    )
    half = load(folder, trust_remote_code=True, dtype=torch.bfloat16)
    return {
        "version": transformers.__version__,
        "complaints": [str(note) for kind in notes.values() for note in kind],
        "loss": model(rows, labels=rows.contiguous()).loss.item(),
        "bf16_loss": half(rows, labels=rows.contiguous()).loss.item(),
        "generated": [alone[0, 9:].tolist(), *padded[:, 9:].tolist()],
        "greedy": [greedy(text) for text in (prompts[0], prompts[0], prompts[1, 4:])],
        "beam_score": beams.sequences_scores.item(),
        "beam_loss": model(beams.sequences, labels=new).loss.item(),
        "moved_by_padding": shifted.abs().max().item(),
    }


if __name__ == "__main__":
    tokens = torch.from_numpy(np.load(sys.argv[1])).long()
    print(json.dumps([examine(folder, tokens) for folder in sys.argv[2:]]))
