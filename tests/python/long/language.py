"""Small language models, and what transformers gives for them."""

import numpy as np

import families

# The vocabulary takes several tiles of logits on any device, and the last is a narrow one.
VOCABULARY = 8301
_WORDS = {"vocab_size": VOCABULARY}
MODELS = {
    "mixtral": families.MIXTRAL | _WORDS,
    "qwen3_moe": families.QWEN3_MOE | {"tie_word_embeddings": True},
    "llama": families.FAMILIES["llama"] | _WORDS | {"tie_word_embeddings": True},
    "gemma3": families.FAMILIES["gemma3"] | {"final_logit_softcapping": 1.5},
}


def save(fields, folder, **saving):
    from transformers import AutoModelForCausalLM

    model = families.build(fields, folder, AutoModelForCausalLM)
    model.save_pretrained(folder, **saving)
    return model


def distributions(model, ids):
    """Row i has the log-probability of every token after token i."""
    import torch

    with torch.inference_mode():
        logits = model(torch.tensor([ids], device=model.device)).logits[0]
    return logits.float().log_softmax(-1).cpu().numpy()


def logprobs(model, sequences):
    """With the sequences end to end."""
    rows = ([0, *distributions(model, ids)[range(len(ids) - 1), ids[1:]]] for ids in sequences)
    return np.concatenate(list(rows))


def states(model, sequences):
    """For each sequence, [hidden states, tokens, width]."""
    import torch

    with torch.inference_mode():
        inputs = (torch.tensor([ids], device=model.device) for ids in sequences)
        outputs = [model(input_ids=ids, output_hidden_states=True) for ids in inputs]
    return [torch.cat(each.hidden_states).float().cpu().numpy() for each in outputs]


def after_prefix(model, prefix, sequences, layers, head=True):
    """What each sequence's own tokens get, when it follows `prefix`."""
    wholes = [prefix + ids for ids in sequences]
    rows = [np.hstack(each[layers])[len(prefix) :] for each in states(model, wholes)]
    results = {
        "hidden states": np.concatenate(rows),
        "means": np.stack([each.mean(0) for each in rows]),
    }
    if head:
        scores = [logprobs(model, [ids])[len(prefix) :] for ids in wholes]
        results["log-probabilities"] = np.concatenate(scores)
    return results


def ours_after_prefix(client, prefix, sequences, layers, head=True, **options):
    options["prefix"] = prefix
    results = {
        "hidden states": client.encode(sequences, pooling="none", layers=layers, **options).values,
        "means": client.encode(sequences, pooling="mean", layers=layers, **options).values,
    }
    if head:
        results["log-probabilities"] = client.score(sequences, **options).logprobs
    return results
