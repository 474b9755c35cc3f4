"""Speculative decoding. A worker without --speculative-config runs none of this. A step has four phases:

1. A drafter proposes the next few tokens of each request that decodes (`drafters/`). A draft model first catches up
   on the tokens that it has not seen.
2. The target model computes each request's last token and its drafts, as one row each (`target`).
3. A token is sampled at each of those rows, exactly as without speculation (`verifier`).
4. Drafts are accepted while they equal the sampled tokens, and the drafter learns what was accepted (`runner`).

The host never waits for the outcome. It plans a step for the least length that each request can have, and the device
corrects the plan with the true one (`attention`).
"""
