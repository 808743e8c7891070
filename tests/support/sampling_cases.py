"""Sampling rules for testing a fast sampler against the plain one."""

from hypothesis import strategies as st

from framework.sampling import SamplingRules

RULES = st.builds(
    SamplingRules,
    key=st.integers(0, 2**64 - 1),
    prompt_length=st.just(3),
    temperature=st.sampled_from([0, 0.5, 1, 4]),
    top_k=st.sampled_from([0, 1, 5, 5000]),
    top_p=st.sampled_from([1e-9, 0.3, 0.95, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
    repetition_penalty=st.sampled_from([0.5, 1, 1.5]),
    presence_penalty=st.sampled_from([0, 1]),
    frequency_penalty=st.sampled_from([-1, 0, 0.5]),
    bias=st.sampled_from([[], [(2, 5.0), (6, -3.0)]]),
    ids_without_token=st.sampled_from([[], [0, 7]]),
    logprobs_mode=st.sampled_from([None, "raw", "tempered", "processed"]),
    top_logprobs=st.sampled_from([0, 3, 20]),
)
