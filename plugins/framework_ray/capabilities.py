"""The backend can pass on every option. A loaded engine has just what its replicas have."""

from framework import Capabilities

CAPABILITIES = Capabilities.steered(
    "images",
    "extra_body",
    "adapter",
    "return_hidden_states",
    "return_sampling_mask",
    "return_routed_experts",
    "activations",
    "steering",
    "prompt_embeds",
)
