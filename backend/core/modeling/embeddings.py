"""A model's token embeddings, and giving them a row for each token."""

from typing import Any

from torch import nn


def embedding_weights(network: Any) -> list[nn.Parameter]:
    """Those of the input, and of an output head that is not tied to them."""
    layers = filter(None, (network.get_input_embeddings(), network.get_output_embeddings()))
    return list({id(layer.weight): layer.weight for layer in layers}.values())


def fit_embeddings(network: Any, tokens: int, held: int | None = None) -> None:
    """Give each of the tokenizer's tokens a row. A new one starts as the mean of the others.

    `held` is the number of rows in the embeddings of an adapter, which replace the base's.
    """
    rows = len(network.get_input_embeddings().weight)
    if held or tokens > rows:
        network.embeddings_were_added = True
    if (wanted := held or max(tokens, rows)) != rows:
        network.resize_token_embeddings(wanted, mean_resizing=False)
        for layer in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
            layer.weight.data[rows:] = layer.weight.data[:rows].mean(0)
