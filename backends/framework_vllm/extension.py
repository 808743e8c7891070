"""Runs in vLLM's worker processes, which mix this class into their own."""

from typing import Any


class Extension:
    model_runner: Any

    def repack_output_head(self) -> None:
        """On a CPU the head multiplies by a packed copy, which a reload leaves stale if it is tied to the embedding."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        for module in self.model_runner.get_model().modules():
            if isinstance(module, ParallelLMHead):
                module.quant_method.process_weights_after_loading(module)
