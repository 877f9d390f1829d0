# Group Relative Policy Optimization (Shao et al., 2024), with a token-level mean and no KL term.
estimator: grpo
clip_low: 0.2
clip_high: 0.2
aggregation: token_mean
kl_coef: 0.0
