"""Rollouts: agents call the policy through a gateway, which records the exact tokens of every call.

One episode passes through these modules:

    collector   opens a session for each episode of a group, runs the agent, and has the result graded
    agent       runs the user's agent, and decides how the episode ended
    gateway     receives the agent's OpenAI-style requests, and records each call in the session
    sampler     turns a request into token ids (`history`), samples, and parses the reply (`replies`)
"""
