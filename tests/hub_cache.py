"""A Hugging Face cache that stands in for the hub."""

import huggingface_hub


def use_hub_cache(cache, assign=setattr):
    assign(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    assign(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
