"""A user's own extension of vLLM's worker."""


class Greeter:
    def greet(self):
        return "hello"
