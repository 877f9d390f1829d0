# The teacher is the only signal. With another algorithm, such as grpo, the task's reward counts beside it.
estimator: zero
loss: ppo
aggregation: token_mean
